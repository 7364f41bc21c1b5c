// Whatever comes from the server is put in the page as text, never as markup.
const byId = (id) => document.getElementById(id);

let episodes = [];
let current = null;
let opened = 0;
let key = "";
let working = null; // an AbortController
let waitingFor = null; // the action under way

async function call(method, path, body, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method, headers, body: JSON.stringify(body), signal: working?.signal, ...options };
  const response = await fetch(`v1/${path}`, request);
  if (!response.ok) {
    const refusal = await response.json().catch(() => ({ error: { message: `HTTP ${response.status}` } }));
    throw Object.assign(new Error(refusal.error.message), { status: response.status });
  }
  return response.status === 204 ? null : response.json();
}

const post = (route, body) => call("POST", `episodes/${current.id}/${route}`, body);

/** An event handler that does one thing at a time, and shows how it went. */
const handler = (work) => async (event) => {
  event?.preventDefault();
  if (working) return;
  working = new AbortController();
  byId("error").hidden = true;
  try {
    const done = work();
    draw();
    await done;
  } catch (error) {
    byId("error").textContent = error instanceof TypeError ? "The server does not answer." : error.message;
    byId("error").hidden = error.name === "AbortError";
  }
  working = waitingFor = null;
  draw();
  byId(current ? "action" : "key").focus();
};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function turnCard(turn) {
  const card = byId("turn").content.firstElementChild.cloneNode(true);
  for (const part of card.children) part.textContent = turn[part.className] ?? "";
  card.classList.toggle("waiting", turn === waitingFor);
  return card;
}

function tab(episode) {
  const onclick = handler(() => (current = episode));
  return element("button", { onclick, ariaCurrent: String(episode === current) }, episode.title);
}

function draw() {
  const turns = current?.history ?? [];
  const tools = (current?.tools ?? []).map((tool) => JSON.stringify(tool));
  const actions = [current?.action_space, ...tools].filter(Boolean).join("\n");
  byId("branches").replaceChildren(...episodes.map(tab));
  byId("opening").hidden = !current;
  byId("domain").textContent = `Simulating ${current?.domain}`;
  byId("initial-state").textContent = current?.initial_state ?? "";
  byId("action-space").textContent = actions;
  byId("actions").hidden = !actions;
  byId("turns").replaceChildren(...[...turns, waitingFor].filter(Boolean).map(turnCard));
  for (const id of ["send", "fork", "close"]) byId(id).disabled = !current || Boolean(working);
  for (const id of ["undo", "reset", "save"]) byId(id).disabled = !turns.length || Boolean(working);
  byId("send").hidden = Boolean(waitingFor);
  byId("stop").hidden = !waitingFor;
  byId("scroll").scrollTop = byId("scroll").scrollHeight;
}

function open(episode, history, origin = "") {
  current = { ...episode, history, number: ++opened, title: `Episode ${opened}${origin}` };
  episodes.push(current);
}

async function start() {
  const options = {};
  for (const field of byId("settings").elements) {
    if (field.checked) (options.controls ??= []).push(field.value);
    if (field.name && field.value) options[field.name] = field.type === "number" ? field.valueAsNumber : field.value;
  }
  open(await call("POST", "episodes", options), []);
}

async function connect() {
  key = byId("key").value.trim();
  let status;
  try {
    status = await call("GET", "status");
  } catch (error) {
    if (error.status !== 401) throw error;
    byId("unlock").hidden = false;
    if (key) throw new Error("That is not the server's API key.");
    return;
  }
  byId("unlock").hidden = true;
  byId("settings").hidden = false;
  byId("model").textContent = status.model;
  byId("domains").append(...status.domains.map((value) => element("option", { value })));
  const checkbox = (value) => element("label", {}, element("input", { type: "checkbox", value }), value);
  byId("controls").append(...status.controls.map(checkbox));
  await start();
}

async function act() {
  const turn = { action: byId("action").value, instruction: byId("steer").value };
  if (!current || !turn.action) return;
  waitingFor = turn;
  byId("action").value = byId("steer").value = "";
  try {
    current.history.push({ ...turn, ...(await post("step", turn)) });
  } catch (error) {
    byId("action").value ||= turn.action;
    byId("steer").value ||= turn.instruction;
    if (error.name === "AbortError") {
      // The step may have ended just before it was stopped.
      working = new AbortController();
      current.history.push(...(await call("GET", `episodes/${current.id}`)).turns.slice(current.history.length));
    }
    throw error;
  }
}

async function goBack(route) {
  current.history.length = (await post(route)).turns;
}

async function save() {
  const line = `${JSON.stringify(await call("GET", `episodes/${current.id}`))}\n`;
  const href = URL.createObjectURL(new Blob([line], { type: "application/jsonl" }));
  element("a", { href, download: `episode-${current.number}.jsonl` }).click();
  URL.revokeObjectURL(href);
}

async function close() {
  await call("DELETE", `episodes/${current.id}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
  episodes = episodes.filter((episode) => episode !== current);
  current = episodes.at(-1) ?? null;
  if (!current) await start();
}

byId("unlock").onsubmit = handler(connect);
byId("settings").onsubmit = handler(start);
byId("act").onsubmit = handler(act);
byId("undo").onclick = handler(() => goBack("rewind"));
byId("reset").onclick = handler(() => goBack("reset"));
byId("fork").onclick = handler(async () => open(await post("fork"), [...current.history], `, from ${current.number}`));
byId("save").onclick = handler(save);
byId("close").onclick = handler(close);
byId("stop").onclick = () => working?.abort();
byId("action").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) handler(act)(event);
  if (event.key === "Escape" && waitingFor) working.abort();
};
addEventListener("pagehide", (event) => {
  if (event.persisted) return;
  for (const { id } of episodes) call("DELETE", `episodes/${id}`, undefined, { keepalive: true, signal: null });
});
handler(connect)();

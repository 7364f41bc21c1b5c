// The page's state and what its controls do. Episodes live in the browser's storage, so they outlast the server.
import { call, forget, setKey, step, stored, upload } from "./server.js";
import { argumentFields, byId, element, readArguments, readSettings, showSettings, turnCard } from "./view.js";

let status = null;
let episodes = [];
let current = null;
let working = null; // an AbortController
let waitingFor = null; // the action under way
const typed = []; // what Up recalls
let recalled = 0;

const storageKey = () => `nextstate ${location.pathname} ${status.model}`;

function load() {
  episodes = JSON.parse(localStorage.getItem(storageKey()) ?? "[]");
  select(episodes.find(({ number }) => String(number) === sessionStorage.episode) ?? episodes.at(-1) ?? null);
}

function keep() {
  try {
    if (status) localStorage.setItem(storageKey(), JSON.stringify(episodes));
  } catch {
    throw new Error("The browser has no room for these episodes, so a reload would lose work. Download or close some.");
  }
}

function select(episode) {
  current = episode;
  if (!episode) return;
  sessionStorage.episode = episode.number;
  showSettings(byId("settings"), { ...episode.options, domain: episode.start.domain });
  byId("tool").replaceChildren(...episode.start.tools.map(({ name }) => element("option", {}, name)));
  byId("tool").onchange();
}

/** An event handler that does one thing at a time, and shows how it went. */
const handler = (work) => async (event) => {
  event?.preventDefault();
  if (working || event?.detail > 1) return; // the second click of a double click
  working = new AbortController();
  byId("error").hidden = true;
  try {
    const done = work();
    draw();
    await done;
    keep();
  } catch (error) {
    if (error.code === "invalid_api_key") byId("unlock").hidden = false;
    const detail = error.detail ? [element("details", {}, element("summary", {}, "Details"), error.detail)] : [];
    byId("error").replaceChildren(error.message, ...detail);
    byId("error").hidden = error.name === "AbortError";
  }
  working = waitingFor = null;
  draw();
};

function draw() {
  const { history = [], start = {} } = current ?? {};
  const actions = [start.action_space, ...(start.tools ?? []).map((tool) => JSON.stringify(tool))].filter(Boolean);
  const examples = history.length || waitingFor ? [] : (status?.examples[start.domain] ?? []);
  const forgotten = history.at(-1)?.forgotten ?? 0;
  const card = (turn, place) => turnCard(turn, { waiting: turn === waitingFor, forgotten: place < forgotten });
  const tab = (episode) =>
    element("button", { onclick: handler(() => select(episode)), ariaCurrent: String(episode === current) }, episode.title);
  byId("branches").replaceChildren(...episodes.map(tab));
  byId("opening").hidden = !current;
  byId("domain").textContent = `Simulating ${start.domain}`;
  byId("initial-state").textContent = start.initial_state ?? "";
  byId("action-space").textContent = actions.join("\n");
  byId("actions").hidden = !actions.length;
  byId("turns").replaceChildren(...[...history, waitingFor].filter(Boolean).map(card));
  byId("examples").hidden = !examples.length;
  byId("examples").lastChild.replaceChildren(...examples.map((text) => element("button", { onclick: () => type(text) }, text)));
  byId("tools").hidden = !start.tools?.length;
  for (const id of ["send", "fork", "close"]) byId(id).disabled = !current || Boolean(working);
  for (const id of ["undo", "reset", "save"]) byId(id).disabled = !history.length || Boolean(working);
  byId("send").hidden = Boolean(waitingFor);
  byId("stop").hidden = !waitingFor;
  byId("scroll").scrollTop = byId("scroll").scrollHeight;
}

function type(text) {
  byId("action").value = text;
  byId("action").focus();
}

async function open(options, history = [], origin = "") {
  const number = Math.max(0, ...episodes.map((each) => each.number)) + 1;
  const episode = { options, history, number, title: `Episode ${number}${origin}` };
  await upload(episode, working.signal);
  episodes.push(episode);
  select(episode);
}

async function connect() {
  const key = byId("key").value.trim();
  if (key) setKey(key);
  let reply;
  try {
    reply = await call("GET", "status");
  } catch (error) {
    if (error.code !== "invalid_api_key") throw error;
    byId("unlock").hidden = false;
    if (key) throw new Error("That is not the server's API key.");
    return;
  }
  byId("unlock").hidden = true;
  if (status) return; // only the key has changed
  status = reply;
  byId("setup").hidden = false;
  byId("setup").open = !matchMedia("(max-width: 760px)").matches;
  byId("model").textContent = status.model;
  const domains = status.domains.map((name) => element("option", {}, name));
  if (domains.length) byId("domain-field").replaceWith(element("select", { name: "domain" }, ...domains));
  const checkbox = (value) => element("label", {}, element("input", { type: "checkbox", value }), value);
  byId("controls").append(...status.controls.map(checkbox));
  load();
  if (!current) await open({});
}

async function act(action) {
  const turn = { action, instruction: byId("steer").value };
  if (!current || !action) return;
  waitingFor = turn;
  recalled = typed.push(action);
  byId("steer").value = "";
  try {
    current.history.push({ typed: action, ...(await step(current, turn, working.signal)) });
  } catch (error) {
    // If something else has been typed meanwhile, Up brings this action back.
    byId("action").value ||= action;
    byId("steer").value ||= turn.instruction;
    throw error;
  }
}

function actAsTyped() {
  const action = byId("action").value;
  byId("action").value = "";
  return act(action);
}

function recall(change) {
  recalled = Math.min(Math.max(recalled + change, 0), typed.length);
  byId("action").value = typed[recalled] ?? "";
}

const mayDiscard = (verb) =>
  !current.history.length || confirm(`${verb} ${current.title}, and lose its ${current.history.length} turns?`);

/** The file is a trajectory. It also keeps the settings and each answer's source, so that it opens as it was. */
function save() {
  const { domain, initial_state, action_space, tools } = current.start;
  const meta = { model: status.model, page: { options: current.options, history: current.history } };
  const trajectory = { version: 1, id: `episode-${current.number}`, domain, source: "simulated", simulated: true };
  const line = JSON.stringify({ ...trajectory, initial_state, action_space, tools, meta, turns: current.history.map(stored) });
  const href = URL.createObjectURL(new Blob([`${line}\n`], { type: "application/jsonl" }));
  element("a", { href, download: `episode-${current.number}.jsonl` }).click();
  URL.revokeObjectURL(href);
}

async function openFile() {
  const [file] = byId("file").files;
  let trajectory;
  try {
    trajectory = JSON.parse((await file.text()).trim().split("\n")[0]);
  } catch {
    trajectory = null;
  }
  byId("file").value = "";
  if (!Array.isArray(trajectory?.turns)) throw new Error(`${file.name} is not a downloaded episode or a trajectory file.`);
  const { domain, initial_state, action_space, instruction, tools, turns, meta } = trajectory;
  const { options, history } = meta?.page ?? { options: { domain, initial_state, action_space, instruction, tools }, history: turns };
  await open(options, history, `, ${file.name}`);
}

async function close() {
  if (!mayDiscard("Close")) return;
  await forget(current);
  episodes = episodes.filter((episode) => episode !== current);
  select(episodes.at(-1) ?? null);
  if (!current) await open({});
}

byId("unlock").onsubmit = handler(connect);
byId("settings").onsubmit = handler(() => open(readSettings(byId("settings"))));
byId("file").onchange = handler(openFile);
byId("act").onsubmit = handler(actAsTyped);
byId("call").onsubmit = handler(() => act(JSON.stringify({ name: byId("tool").value, arguments: readArguments(byId("arguments")) })));
byId("tool").onchange = () =>
  byId("arguments").replaceChildren(...argumentFields(current.start.tools[byId("tool").selectedIndex]));
byId("undo").onclick = () => handler(() => current.history.pop())(); // each click of a double click undoes a turn
byId("reset").onclick = handler(() => mayDiscard("Reset") && current.history.splice(0));
byId("fork").onclick = handler(() => open(current.options, [...current.history], `, from ${current.number}`));
byId("save").onclick = handler(save);
byId("close").onclick = handler(close);
byId("stop").onclick = () => working?.abort();
byId("action").onkeydown = (event) => {
  const oneLine = !event.target.value.includes("\n");
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) handler(actAsTyped)(event);
  if (event.key === "Escape" && waitingFor) working.abort();
  if (["ArrowUp", "ArrowDown"].includes(event.key) && (oneLine || event.target.value === typed[recalled])) {
    event.preventDefault();
    recall(event.key === "ArrowUp" ? -1 : 1);
  }
};
// Another tab has changed the episodes.
addEventListener("storage", () => {
  if (!status || working) return;
  load();
  draw();
});
handler(connect)().then(() => byId(current ? "action" : "key").focus());

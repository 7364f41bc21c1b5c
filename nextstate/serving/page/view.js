// Builds the page's elements. Whatever comes from the server is put in as text, never as markup.

const SOURCES = {
  handler: "From your handler",
  recorded: "Recorded in the logs",
  derived: "Derived from the logs",
  model: "Written by the model",
};
const GUESS_BELOW = 0.5;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function provenance({ source, confidence }) {
  if (!source) return "";
  if (confidence === null) return `${SOURCES[source]}, confidence unknown`;
  const sure = `${SOURCES[source]}, ${Math.floor(confidence * 100)}% sure`;
  return confidence < GUESS_BELOW ? `A guess, and probably wrong. ${sure}` : sure;
}

export function turnCard(turn, { waiting, forgotten }) {
  const card = byId("turn").content.firstElementChild.cloneNode(true);
  const part = (name) => card.querySelector(`.${name}`);
  part("action").textContent = turn.typed ?? turn.action;
  for (const name of ["instruction", "reasoning", "observation"]) part(name).textContent = turn[name] ?? "";
  part("provenance").textContent = provenance(turn);
  const evidence = turn.evidence ?? [];
  part("evidence").hidden = !evidence.length;
  part("evidence").firstChild.textContent = `${evidence.length} logged turn${evidence.length > 1 ? "s" : ""} behind it`;
  for (const { episode, turn: number, action, observation } of evidence) {
    const where = element("p", { className: "note" }, `${episode}, turn ${number + 1}`);
    part("evidence").append(where, element("pre", {}, `${action}\n${observation}`));
  }
  card.classList.toggle("guess", (turn.confidence ?? 1) < GUESS_BELOW);
  card.classList.toggle("waiting", waiting);
  card.classList.toggle("forgotten", forgotten);
  return card;
}

/** One field for each of a tool's arguments. Anything but text is typed as JSON. */
export function argumentFields(tool) {
  const { properties = {}, required = [] } = tool?.parameters ?? {};
  return Object.entries(properties).map(([name, schema]) => {
    const options = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
    const isText = options ? options.every((each) => typeof each === "string") : schema.type === "string";
    const field = options
      ? element("select", {}, ...["", ...options].map((each) => element("option", {}, isText || each === "" ? each : JSON.stringify(each))))
      : element("input", { autocomplete: "off", placeholder: schema.description ?? "" });
    Object.assign(field, { name, required: required.includes(name) });
    field.dataset.json = isText ? "" : "yes";
    return element("label", {}, isText || options ? name : `${name} (${schema.type ?? "any value"}, as JSON)`, field);
  });
}

export function readArguments(container) {
  const filled = [...container.querySelectorAll("input, select")].filter((field) => field.value);
  return Object.fromEntries(
    filled.map(({ name, value, dataset }) => {
      try {
        return [name, dataset.json ? JSON.parse(value) : value];
      } catch {
        throw new Error(`Write ${name} as JSON, such as 3, "text" or ["a", "b"].`);
      }
    }),
  );
}

export function readSettings(form) {
  const options = {};
  for (const field of form.elements) {
    if (field.checked) (options.controls ??= []).push(field.value);
    if (field.name && field.value) options[field.name] = field.type === "number" ? field.valueAsNumber : field.value;
  }
  return options;
}

export function showSettings(form, options) {
  for (const field of form.elements) {
    if (field.type === "checkbox") field.checked = options.controls?.includes(field.value) ?? false;
    else if (field.name) field.value = options[field.name] ?? "";
  }
}

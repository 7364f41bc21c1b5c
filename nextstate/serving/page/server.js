// Requests to the server, and its errors in words that say what to try.
// The page owns each episode's history. The server holds a copy, which is made again whenever it is gone or differs.

const ADVICE = {
  simulation_failed:
    "The model gave no usable answer to this action. Try one like the examples, or undo a few turns. " +
    "If its answers are being cut off, start the server with a higher --max-new-tokens.",
  invalid_api_key: "The server needs its API key. Enter it, and try again.",
};

export function setKey(key) {
  if (!/^[ -~]*$/.test(key)) throw new Error("An API key has only plain ASCII characters. Check it for curly quotes.");
  sessionStorage.apiKey = key;
}

export async function call(method, path, body, signal) {
  const key = sessionStorage.apiKey;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let response, reply;
  try {
    response = await fetch(`v1/${path}`, { method, headers, body: JSON.stringify(body), signal });
    reply = await response.text();
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Your episodes are kept here.");
  }
  if (response.ok) return reply && JSON.parse(reply);
  const { code, message } = reply.startsWith('{"error"') ? JSON.parse(reply).error : { message: `HTTP ${response.status}` };
  throw Object.assign(new Error(ADVICE[code] ?? message), { code, detail: ADVICE[code] && message });
}

/** The fields of a turn that a trajectory file has. */
export const stored = ({ action, observation, instruction, reasoning }) => ({ action, observation, instruction, reasoning });

/** Give the server a copy of the episode, and note how it starts. */
export async function upload(episode, signal) {
  await forget(episode);
  const { id, ...start } = await call("POST", "episodes", { ...episode.options, turns: episode.history.map(stored) }, signal);
  Object.assign(episode, { id, start });
}

export async function forget(episode) {
  // If this fails, the server drops its copy when it has been idle.
  if (episode.id) await call("DELETE", `episodes/${episode.id}`).catch(() => {});
  episode.id = null;
}

/** `turn` tells the server which step this is, so sending it again after a lost reply adds no second turn. */
export async function step(episode, action, signal) {
  const send = () => call("POST", `episodes/${episode.id}/step`, { ...action, turn: episode.history.length }, signal);
  try {
    if (episode.id) return await send();
  } catch (error) {
    if (!["episode_not_found", "out_of_step"].includes(error.code)) throw error;
  }
  await upload(episode, signal);
  return send();
}

// Calls the HTTP API, on whichever coordinator answers.

const KEY = "gpulease-token";
const FAREWELL_KEY = "gpulease-signed-out";
const PATIENCE_MS = 4000;
const ROUNDS = 3;

const others = document.querySelector("meta[name=coordinators]")?.getAttribute("content")?.split(" ") ?? [];
const origins = [...new Set([location.origin, ...others.filter((it) => it.startsWith("https") || location.protocol === "http:")])];
let current = 0;
let generation = 0;

/** The cluster has said no, and asking again would change nothing. */
export class Refusal extends Error {
  /** @param {{kind: string, message: string}} error */
  constructor({ kind, message }) {
    super(message);
    this.kind = kind;
  }
}

export const token = {
  get: () => localStorage.getItem(KEY) ?? "",
  /** @param {string} secret */
  set(secret) {
    localStorage.setItem(KEY, secret);
    localStorage.removeItem(FAREWELL_KEY);
  },
  /** `why` is stored first, so that the other tabs find it when they notice that the token has gone. @param {string} why */
  forget(why) {
    localStorage.setItem(FAREWELL_KEY, why);
    localStorage.removeItem(KEY);
  },
  whyForgotten: () => localStorage.getItem(FAREWELL_KEY) ?? "",
};

/** @param {string} url @param {object} message @param {string} secret @param {number} patience */
async function post(url, message, secret, patience) {
  const headers = { authorization: `Bearer ${secret}`, "gpulease-generation": String(generation) };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(message), signal: AbortSignal.timeout(patience) });
  generation = Math.max(generation, Number(response.headers.get("gpulease-generation")));
  const lines = (await response.text()).trim().split("\n").map((line) => JSON.parse(line));
  const error = lines.at(-1).error;
  if (error) throw error.kind === "unavailable" ? new Error(error.message) : new Refusal(error);
  return response.headers.get("content-type")?.includes("ndjson") ? lines : lines[0];
}

/**
 * Every call is safe to repeat, if one that takes a request id has one.
 * @template {keyof Answers} M
 * @param {M} method
 * @returns {Promise<Answers[M]>}
 */
export async function call(method, message = {}, secret = token.get()) {
  let cause = "no coordinator answers";
  for (let tries = 0, at = current; tries < ROUNDS * origins.length; tries++, at = (at + 1) % origins.length) {
    const round = Math.floor(tries / origins.length);
    try {
      const answer = await post(`${origins[at]}/api/v1/${method}`, message, secret, PATIENCE_MS << round);
      current = at;
      return answer;
    } catch (error) {
      if (error instanceof Refusal) throw error;
      // What a coordinator says tells more than that another is down.
      if (error instanceof Error && error.name === "Error") cause = error.message;
      await new Promise((resolve) => setTimeout(resolve, 200 * round));
    }
  }
  throw new Error(cause);
}

export const newSecret = () => [...crypto.getRandomValues(new Uint8Array(32))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

/**
 * Exchanges a link's code or a token for a session, and returns the secret that the browser is to keep.
 * @param {Proof} proof
 */
export async function signIn({ code, pasted, session }) {
  if (!/^[\x21-\x7e]+$/.test(pasted ?? code ?? "")) throw new Refusal({ kind: "unauthenticated", message: "That is not a link or a token." });
  if (pasted) {
    code = newSecret();
    try {
      await call("CreateSignInCode", { secret: code }, pasted);
    } catch (error) {
      // A cluster has no sessions until all its coordinators are upgraded.
      if (error instanceof Refusal && error.kind === "conflict") return pasted;
      throw error;
    }
  }
  await call("SignIn", { secret: session }, code);
  return session;
}

/** What a link's address, or the text of the form, signs in with. @param {string} text @returns {Proof} */
export function proofIn(text) {
  const code = /#code=(.*)/.exec(text)?.[1];
  return code === undefined ? { pasted: text, session: newSecret() } : { code, session: newSecret() };
}

export async function allQueues() {
  /** @type {QueueState[]} */
  const queues = [];
  let token = "";
  do {
    const page = await call("ListQueues", { page: { token } });
    queues.push(...page.queues);
    token = page.next_page;
  } while (token);
  return queues;
}

/** @param {string} base64 */
export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

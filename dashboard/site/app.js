// Signs in, follows the address, and keeps its page current.

import { Refusal, call, proofIn, signIn, token } from "./api.js";
import { h, render } from "./dom.js";
import { when } from "./format.js";
import { fleet } from "./pages/fleet.js";
import { job } from "./pages/job.js";
import { jobs } from "./pages/jobs.js";
import { members } from "./pages/members.js";
import { node } from "./pages/node.js";
import { queues } from "./pages/queues.js";
import { usage } from "./pages/usage.js";

/** Each with the tab that it is under. @type {Map<string, [(place: Place) => Page, string]>} */
const PAGES = new Map([
  ["", [fleet, "Fleet"]], ["queues", [queues, "Queues"]], ["jobs", [jobs, "Jobs"]], ["usage", [usage, "Usage"]],
  ["members", [members, "Coordinators"]], ["node", [node, "Fleet"]], ["job", [job, "Jobs"]],
]);
/** A page rests for this long between loads, or for so many times as long as its last one took. */
const [REST_MS, REST_TIMES, LONGEST_REST_MS] = [1000, 4, 5000];
const LATE_MS = 4000;
/** The page that needs no quorum, and so cannot wait to hear who is signed in. */
const MEMBERS = "#/members";

const root = /** @type {HTMLElement} */ (document.getElementById("app"));
const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
/** @type {Me | undefined} */
let me;
/** What is on show. @type {{page?: Page, tab?: string, loaded?: number, problem?: Error}} */
let view = {};
/** Counts the addresses that were opened, so that the loop of an earlier one ends. */
let visits = 0;
let wake = () => {};
let news = "";

/** @param {string} theme */
function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("gpulease-theme", theme);
  draw();
}

function header() {
  const theme = document.documentElement.dataset.theme;
  const other = (theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches) ? "light" : "dark";
  const isIn = token.get() !== "";
  const isStale = view.problem && !(view.problem instanceof Refusal);
  return h("header.top", null,
    h("a.brand", { href: "#/" }, h("img", { src: "/icon.svg", alt: "" }), "gpulease"),
    isIn && h("nav", { "aria-label": "Pages" }, [...PAGES].slice(0, 5).map(([path, [, tab]]) => h("a", { href: `#/${path}`, "aria-current": tab === view.tab && "page" }, tab))),
    h("div.tools", null,
      isIn && (isStale || view.loaded) && h(`span.pulse.${isStale ? "bad" : "good"}`, { role: "status" }, isStale ? "Reconnecting" : "Live"),
      me && h("span.dim", null, me.user === me.role ? me.user : `${me.user} (${me.role})`),
      h("button.quiet", { onclick: () => setTheme(other), "aria-label": `Use the ${other} theme` }, other === "dark" ? "Dark" : "Light"),
      isIn && h("button.quiet", { onclick: endSession }, "Sign out")));
}

function signInForm() {
  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  const onsubmit = (event) => {
    event.preventDefault();
    visit(proofIn(String(new FormData(event.target).get("token")).trim()));
  };
  return h("form.card.sign-in", { onsubmit },
    h("h1", null, "Sign in"),
    h("p", null, "Open the link that ", h("code", null, "gpulease dashboard"), " prints, or paste it here."),
    h("label", null, "Link or token", h("input", { name: "token", type: "password", required: true, autocomplete: "off" })),
    h("button.primary", null, "Sign in"));
}

function draw() {
  const { page, loaded, problem } = view;
  const since = loaded && !(problem instanceof Refusal) ? `This is as of ${when(loaded)}: ` : "";
  document.title = page ? `${page.title} · gpulease` : "gpulease";
  render(root, [
    header(),
    h("main", { tabindex: -1 },
      problem && h("p.problem", { role: "alert" }, since + problem.message),
      loaded ? page?.draw() : !token.get() && signInForm()),
    h("p.news", { role: "status" }, news),
  ]);
}

/** Shows the form for signing in, and says `why` there and in a dialog that is open. @param {string} why */
function showSignedOut(why) {
  [me, view] = [undefined, { problem: why ? new Error(why) : undefined }];
  visits++;
  draw();
  if (!dialog.open) return;
  render(dialog, h("form", { id: "signed-out", method: "dialog" },
    h("h2", { id: "question" }, "You are signed out"), h("p.problem", { role: "alert" }, why), h("footer", null, h("button", null, "Close"))));
}

/** For a session that the cluster no longer takes. */
function loseSession() {
  const hasExpired = Date.now() >= (me?.expires_unix_ms ?? Infinity);
  const cause = hasExpired ? "Your session has expired" : me ? "Your token or this session has been revoked" : "Your session has expired, or has been revoked";
  token.forget(`${cause}, so you are signed out. Ask an admin for a new token if you cannot get a new link.`);
  showSignedOut(token.whyForgotten());
}

/** The browser forgets the session at once, even if the cluster cannot be told. */
function endSession() {
  call("SignOut").catch(() => {});
  token.forget("You have signed out in another tab.");
  showSignedOut("");
}

/** @type {Place["act"]} */
function act({ title, text, verb, fields }, change) {
  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    const answers = new FormData(event.target);
    show("", true);
    try {
      await change(answers);
    } catch (error) {
      if (!token.get()) return;
      if (error instanceof Refusal && error.kind === "unauthenticated") return loseSession();
      wake();
      return show(/** @type {Error} */ (error).message);
    }
    dialog.close();
    news = `Done: ${title.replace("?", "")}`;
    setTimeout(() => ((news = ""), draw()), 4000);
    wake();
  };
  const show = (problem = "", isBusy = false) => render(dialog, h("form", { onsubmit },
    h("h2", { id: "question" }, title), h("p", null, text), fields, problem !== "" && h("p.problem", { role: "alert" }, problem),
    h("footer", null, h("button", { type: "button", onclick: () => dialog.close() }, "Back"), h("button.primary", { disabled: isBusy }, verb))));
  render(dialog, []);
  show();
  dialog.showModal();
}

/** @param {Me} user */
function open(user) {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, subject = ""] = path.split("/");
  const [[make, tab], query] = [PAGES.get(name) ?? [fleet, "Fleet"], new URLSearchParams(search)];
  /** From the address as it is now, which typing may have changed before its page has loaded. @param {Record<string, string>} changes */
  const withChanges = (changes) => {
    const [pathNow, searchNow] = location.hash.replace(/^#\/?/, "").split("?");
    const settings = { ...Object.fromEntries(pathNow === path ? new URLSearchParams(searchNow) : query), ...changes };
    return `#/${path}?${new URLSearchParams(Object.entries(settings).filter(([, value]) => value))}`;
  };
  const decoded = new URLSearchParams(`it=${subject.replaceAll("+", "%2B")}`).get("it") ?? "";
  return { tab, page: make({ me: user, subject: decoded, query, with: withChanges, redraw: draw, act }) };
}

/** Shows the page of the address until there is another. The session from a `proof` replaces the old one. @param {Proof} [proof] */
async function visit(proof) {
  const own = ++visits;
  if (location.hash.startsWith("#code=")) {
    proof = proofIn(location.hash);
    history.replaceState(null, "", "#/");
  }
  /** @type {ReturnType<typeof open> | undefined} */
  let opened;
  if (!proof) draw();
  while (own === visits && (proof || token.get())) {
    const began = performance.now();
    /** What was loaded stays, if it is of this address. @param {Error} problem */
    const report = (problem) => (view = { ...opened, loaded: view.page === opened?.page ? view.loaded : undefined, problem });
    const late = setTimeout(() => own === visits && (report(new Error("the cluster is not answering")), draw()), LATE_MS);
    try {
      if (proof) {
        const session = await signIn(proof);
        if (token.get() && token.get() !== session) call("SignOut").catch(() => {});
        token.set(session);
        [proof, me] = [undefined, undefined];
      }
      if (!me && location.hash !== MEMBERS) me = await call("WhoAmI");
      opened ??= open(me ?? { user: "", role: "viewer" });
      await opened.page.load();
      if (own === visits) view = { ...opened, loaded: Date.now() };
    } catch (error) {
      const problem = /** @type {Error} */ (error);
      if (own !== visits) return;
      if (problem instanceof Refusal && problem.kind === "unauthenticated") {
        if (!proof) return loseSession();
        if (!token.get()) return showSignedOut(problem.message);
        [proof, news] = [undefined, "That link does not sign in, so you are who you were."];
        continue;
      }
      if (problem instanceof Refusal && proof && !token.get()) return showSignedOut(problem.message);
      report(problem);
    } finally {
      clearTimeout(late);
    }
    if (own !== visits) return;
    draw();
    // The link that was followed may have gone.
    if (document.activeElement === document.body && visits > 1) root.querySelector("main")?.focus({ preventScroll: true });
    const isUnfinished = !view.problem && view.page?.isUnfinished?.();
    const rest = isUnfinished ? 0 : Math.min(LONGEST_REST_MS, Math.max(REST_MS, REST_TIMES * (performance.now() - began)));
    await new Promise((resolve) => {
      wake = () => resolve(null);
      setTimeout(() => document.hidden || resolve(null), rest);
    });
  }
  if (own === visits) showSignedOut(view.page || dialog.open ? token.whyForgotten() : "");
}

addEventListener("hashchange", ({ oldURL, newURL }) => {
  if (oldURL.split("?")[0] !== newURL.split("?")[0]) scrollTo(0, 0);
  dialog.close();
  visit();
});
addEventListener("resize", draw);
addEventListener("storage", () => {
  // Another tab has signed in, has been signed out, or has changed the theme.
  document.documentElement.dataset.theme = localStorage.getItem("gpulease-theme") ?? "";
  if (!token.get()) return showSignedOut(view.page ? token.whyForgotten() : (view.problem?.message ?? ""));
  me = undefined;
  visit();
});
document.addEventListener("visibilitychange", () => wake());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
document.documentElement.dataset.theme = localStorage.getItem("gpulease-theme") ?? "";
visit();

// Chooses the view that the address names, frames it, and keeps it up to date.
const POLL_MS = 2000;
const PENDING_POLL_MS = 500;
const RUN_VIEWS = {
  run: overviewView,
  learning: learningView,
  rollouts: rolloutsView,
  group: groupView,
  prompt: promptView,
};

const embedded = JSON.parse(document.getElementById("data").textContent);
const source = embedded.run ? pageSource(embedded) : serverSource();
const root = document.getElementById("app");
let shown = {}; // the view on the page
let turn = 0; // of the latest call of `show`. An earlier one that ends later is dropped.
let owed = null; // the `how` of a move that has not been drawn yet
let polling = null;
const lastAddresses = new Map(); // so that a tab leads back to its search or its zoom

// `how` is as in `go`, or "history" for Back and reload, or "refresh" for new data under the same address.
async function show(how) {
  const mine = (turn += 1);
  if (how !== "refresh" && !(owed && how === "typing")) owed = how;
  clearTimeout(polling);
  const slow = setTimeout(() => owed && mine === turn && root.setAttribute("aria-busy", "true"), PATIENCE_MS);
  const route = currentRoute();
  const view = await viewOf(route);
  clearTimeout(slow);
  if (mine !== turn) return;
  [how, owed] = [owed, null];
  root.removeAttribute("aria-busy");
  document.getElementById("lost").textContent = view.error?.isLost ? view.error.message : "";
  if (!(view.error?.isLost && !how)) draw(view, route, how);
  if (source.isServer) polling = setTimeout(poll, view.isPending || view.run?.isReading ? PENDING_POLL_MS : POLL_MS);
}

function poll() {
  if (!document.hidden) show("refresh");
}

async function viewOf(route) {
  let run = null;
  try {
    if (source.isServer && route.view === "compare") return await compareView(route);
    if (source.isServer && !route.params.run) {
      if (!embedded.onlyRun || route.view === "runs") return await runsView(route);
      history.replaceState(history.state, "", address("run", { run: embedded.onlyRun }));
      return await viewOf(currentRoute());
    }
    const known = shown.run?.id === route.params.run ? shown.run : null;
    const answer = await source.run({ run: route.params.run, known: known?.version });
    run = answer.isSame ? known : answer;
    if (!run.head) return { title: run.name, isPending: true, body: [waiting(`Reading ${run.name}…`)] };
    if (run.hasNoTraining) {
      const section = run.sections.length ? await sectionView(run.sections[0], run) : { body: [] };
      return { run, body: [rendered("div.head", run.head), ...section.body] };
    }
    const isSection = run.sections.some((section) => section.view === route.view);
    if (run.isReading && !isSection && route.view && !Object.hasOwn(RUN_VIEWS, route.view))
      return { run, body: [waiting("Reading the run…")] };
    const hasView = Object.hasOwn(RUN_VIEWS, route.view) && (run.hasRollouts || route.view === "learning");
    const view = isSection ? sectionView : hasView ? RUN_VIEWS[route.view] : overviewView;
    return { ...(await view(route, run)), run };
  } catch (error) {
    return { title: "Error", run: run?.head && run, error, body: [notice(error.message, "critical")] };
  }
}

function draw(view, route, how) {
  const isElsewhere = shown.place !== `${route.view} ${route.params.run}`;
  const hadFocus = document.activeElement;
  shown = { ...view, place: `${route.view} ${route.params.run}` };
  if (view.address && view.address !== location.hash) history.replaceState(history.state, "", view.address);
  document.title = [view.title ?? view.run?.title, view.run?.name, source.isServer && "grpo-guard"]
    .filter(Boolean)
    .join(" · ");
  const main = el("main", { "data-key": shown.place, tabindex: -1 }, view.body);
  isDrawing = true;
  patch(
    root,
    [topBar(view), view.run && !view.run.hasNoTraining && runBar(view.run, route), main].filter(Boolean),
    how === "history" || how === "link",
  );
  isDrawing = false;
  drawCharts();
  if (!how) return;
  for (const box of root.querySelectorAll("input.step")) {
    if (how !== "adjust" || box.id === "step")
      Object.assign(box, { value: box.getAttribute("value") }).setCustomValidity("");
  }
  revealWithinBoxes();
  if (how === "history" && history.state?.scroll != null) restorePlace();
  else if (how === "link" || how === "history" || !hadFocus?.isConnected || isElsewhere) arrive(how);
}

// After a link, the reader's eye and the keyboard both go to what it led to.
function arrive(how) {
  const meant = root.querySelector("[data-meant]");
  const { at } = currentRoute().params;
  const curves = at === "curves" && document.getElementById("curves");
  const entry = at?.startsWith("entry-") && document.getElementById(at);
  if (how !== "adjust") scrollTo(0, 0);
  const heading = root.querySelector("main h1");
  if (meant) focusItem(meant);
  else if (curves) {
    curves.scrollIntoView();
    curves.querySelector(".plot")?.focus({ preventScroll: true });
  } else if (entry) {
    entry.open = true;
    entry.scrollIntoView({ block: "center" });
    entry.querySelector("summary").focus({ preventScroll: true });
  } else if (how !== "history") (heading ?? root.querySelector("main")).focus({ preventScroll: true });
}

// A box that scrolls shows its first match, a prompt its end, and the list of groups the current one.
function revealWithinBoxes() {
  for (const box of root.querySelectorAll(".text, .group-list")) {
    const wanted = box.querySelector("mark, [aria-current]");
    if (!wanted && box.matches(".prompt-text") && box.querySelector(".turn")) box.scrollTop = box.scrollHeight;
    if (!wanted) continue;
    const [outer, inner] = [box, wanted].map((node) => node.getBoundingClientRect());
    if (inner.top < outer.top || inner.bottom > outer.bottom)
      box.scrollTop += inner.top - outer.top - box.clientHeight / 3;
    if (inner.left < outer.left || inner.right > outer.right) box.scrollLeft += inner.left - outer.left - 24;
  }
}

function topBar(view) {
  const all = source.isServer && el("a", { href: "#/runs" }, "Runs");
  const crumbs = view.crumb ?? (view.run ? [all, el("span", { title: view.run.name }, view.run.name)] : [all]);
  return el(
    "header.top",
    el(
      "a.brand",
      { href: "#/", "aria-label": "grpo-guard" },
      el(
        "svg",
        { viewBox: "0 0 20 20", "aria-hidden": "true" },
        el("path", { d: "M10 1.5l7 2.5v5.5c0 4.2-2.8 7.4-7 9-4.2-1.6-7-4.8-7-9V4z" }),
        el("path.curve", { d: "M6 12l2.5-3 2 1.5L14 6.5" }),
      ),
      el("span", "grpo-guard"),
    ),
    el("nav.crumbs", { "aria-label": "Where you are" }, crumbs),
    el(
      "button.bare.keys-hint",
      { id: "keys", type: "button", onclick: () => document.getElementById("help").showModal() },
      "Keys",
    ),
    el(
      "button.bare",
      { id: "theme", type: "button", "aria-label": "Switch between light and dark", onclick: switchTheme },
      "◐",
    ),
  );
}

function runBar(run, route) {
  const tabs = [["run", "Overview"]];
  if (run.learning || (source.isServer && run.hasRollouts)) tabs.push(["learning", "Learning"]);
  if (run.hasRollouts) tabs.push(["rollouts", "Rollouts"], ["group", "Groups"]);
  tabs.push(...run.sections.map((section) => [section.view, section.title]));
  const wanted = route.view === "prompt" ? "group" : route.view;
  const current = tabs.some(([view]) => view === wanted) ? wanted : "run";
  if (route.view === current) lastAddresses.set(`${current} ${run.id}`, location.hash);
  const hrefOf = (view) => (view !== current && lastAddresses.get(`${view} ${run.id}`)) || linkTo(view);
  const tab = ([view, title]) => el("a", { href: hrefOf(view), "aria-current": view === current && "page" }, title);
  return el(
    "div.run-bar",
    el("nav.tabs", { "aria-label": "Views of this run" }, tabs.map(tab)),
    el("div.run-state", current !== "run" && verdictBadge(run.verdict), progressOf(run)),
  );
}

function onClick(event) {
  const link = event.target.closest("a[href^='#/']");
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.getAttribute("href"), link.matches("[data-stay]") ? "adjust" : "link");
}

function start() {
  applyTheme();
  history.scrollRestoration = "manual";
  root.replaceChildren();
  document.body.append(keyHelp(), el("div", { id: "lost", role: "alert" }), el("div", { id: "toast", role: "status" }));
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  document.addEventListener("visibilitychange", () => source.isServer && poll());
  systemIsDark.addEventListener("change", applyTheme);
  addEventListener("popstate", () => show("history"));
  let resting = null;
  addEventListener("scroll", () => {
    clearTimeout(resting);
    resting = setTimeout(() => owed || rememberPlace(), 100);
  });
  show("history");
}

start();

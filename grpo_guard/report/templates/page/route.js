// The address holds all that a view shows: "#/group?run=…&step=70". So reload, Back and a copied link all work.

let isDrawing = false;

function currentRoute() {
  const [path, query = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  const search = new URLSearchParams(query);
  return { view: path, params: Object.fromEntries(search), picks: search.getAll("pick") };
}

function address(view, params) {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(params)) {
    for (const item of [value].flat()) {
      if (item != null && item !== "" && item !== false) search.append(name, item === true ? 1 : item);
    }
  }
  const query = search.toString();
  return `#/${view}${query ? `?${query}` : ""}`;
}

// Another view of the same run.
const linkTo = (view, params = {}) => address(view, { run: currentRoute().params.run, ...params });

// This view, with some of its parameters changed.
function linkWith(changes) {
  const route = currentRoute();
  return address(route.view, { ...route.params, pick: route.picks, ...changes });
}

// A parameter as a whole number. The address may have been typed by hand.
function wholeParam(name) {
  const text = currentRoute().params[name];
  return /^-?\d{1,15}$/.test(text ?? "") ? +text : null;
}

// `how` is "link" for a new place, "adjust" for a change within this one, and "typing" for one that more may follow.
function go(target, how = "link") {
  if (isDrawing) return; // a field that is taken off the page fires "change" with what was left in it
  const continuesTyping = how === "typing" && history.state?.how === "typing";
  if (continuesTyping) history.replaceState({ how }, "", target);
  else if (target !== location.hash) {
    rememberPlace();
    history.pushState({ how }, "", target);
  }
  show(how);
}

function rememberPlace() {
  const focused = document.activeElement;
  const focus = focused?.id || focused?.getAttribute("href") || focused?.dataset?.key;
  history.replaceState({ ...history.state, scroll: scrollY, focus }, "");
}

function restorePlace() {
  const { scroll = 0, focus } = history.state ?? {};
  const name = CSS.escape(focus ?? "");
  const focused = focus && document.querySelector(`[id="${name}"], [href="${name}"], [data-key="${name}"]`);
  focused?.focus({ preventScroll: true });
  scrollTo(0, scroll);
}

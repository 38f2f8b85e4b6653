// The search of a run's rollouts. A long run is searched a slice at a time, and hits are shown as they come.
const PAGE_ROWS = 25;
const ROLLOUT_ORDERS = {
  "": "Newest first",
  old: "Oldest first",
  high: "Highest reward",
  low: "Lowest reward",
  advantage: "Highest advantage",
  long: "Longest",
};
const ROLLOUT_KINDS = {
  ...{
    "": "All rollouts",
    train: "Training",
    eval: "Evaluation",
    audit: "Audit samples",
    random: "Random samples",
    unlabelled: "Samples to label",
  },
  ...{ hack: "Labelled hack", fine: "Labelled fine", unsure: "Labelled unsure" },
};
let currentSearch = null;

// A search stays as it is while the run goes on, so that no row moves under the reader.
function searchFor(query, run) {
  const key = JSON.stringify(query);
  if (currentSearch?.key === key && !currentSearch.error?.isLost) return currentSearch;
  const search = { key, rows: [], found: 0, progress: 0, isPending: true, stored: run.stored };
  currentSearch = search;
  search.begun = new Promise((begin) => continueSearch(search, query, begin));
  return search;
}

async function continueSearch(search, query, begin) {
  let cursor = null;
  try {
    do {
      const before = search.rows[PAGE_ROWS] && JSON.stringify(search.rows[PAGE_ROWS].key);
      const slice = await source.search({ ...query, cursor, before, limit: PAGE_ROWS + 1 });
      search.rows = [...search.rows, ...slice.rows]
        .sort((one, other) => compareKeys(one.key, other.key))
        .slice(0, PAGE_ROWS + 1);
      search.totals ??= slice;
      search.found += slice.found;
      search.progress = slice.progress;
      cursor = slice.next;
      search.isPending = cursor != null;
      begin();
      if (currentRoute().view !== "rollouts" && search.isPending) search.key = null; // it begins again if the reader comes back
      if (search === currentSearch && search.key) show("refresh");
    } while (search.isPending && search === currentSearch && search.key);
  } catch (error) {
    Object.assign(search, { error, isPending: false });
    begin();
    show("refresh");
  }
}

const textQuery = ({ match, matchCase, plain, within }) => (match ? { match, matchCase, plain, within } : {});

async function rolloutsView({ params }, run) {
  const extent = [run.firstStep, run.lastStep];
  const range = chosenRange(extent);
  const { where, show: kind, order, after, prompt } = params;
  const query = {
    run: run.id,
    ...textQuery(params),
    where,
    show: kind,
    order,
    after,
    prompt,
    from: params.from ? range[0] : null,
    to: params.to ? range[1] : null,
  };
  const search = searchFor(query, run);
  await Promise.race([search.begun, pause(PATIENCE_MS)]);

  const placeholder =
    source.isServer && !params.plain ? "Search the text, with a regular expression" : "Search the text";
  const filters = el(
    "div.card.filters",
    { role: "search" },
    el(
      "div.toolbar",
      textField("match", "Search", { placeholder, className: "grow.code" }),
      choiceField("within", "Where to search", { "": "in completions", prompt: "in prompts" }),
      toggleField("matchCase", "Aa", "Match case"),
      source.isServer && toggleField("plain", "Plain text", "Take it as it is, and not as a regular expression"),
    ),
    el(
      "div.toolbar",
      source.isServer &&
        textField("where", "Condition", {
          placeholder: "Condition, such as reward > 0.5 AND length < 100",
          waitsForEnter: true,
          className: "grow.code",
        }),
      ...[
        choiceField("show", "Which rollouts", ROLLOUT_KINDS),
        choiceField("order", "Order", ROLLOUT_ORDERS),
        rangeFields(extent),
      ],
    ),
    prompt &&
      el(
        "p",
        "Only one prompt's rollouts. ",
        el("a", { href: linkWith({ prompt: null, after: null }) }, "Show all prompts"),
      ),
  );
  const rows = search.rows.slice(0, PAGE_ROWS);
  const pages = el(
    "nav.pages",
    { "aria-label": "Pages" },
    after && el("a.button", { href: linkWith({ after: null }) }, "First page"),
    search.rows.length > PAGE_ROWS &&
      el("a.button", { id: "next-page", href: linkWith({ after: JSON.stringify(rows.at(-1).key) }) }, "Next page →"),
  );
  const nothing =
    !rows.length &&
    !search.isPending &&
    !search.error &&
    emptyState("Nothing found", "No rollout passes all of these filters.");
  const list = el(
    "div.hits",
    { id: "hits" },
    rows.map((row) => hitRow(row, run, params)),
  );
  return {
    title: "Rollouts",
    body: [
      filters,
      search.error ? notice(search.error.message, "critical") : searchStatus(search, run, params),
      list,
      nothing,
      pages,
    ],
  };
}

function searchStatus(search, run, params) {
  const totals = search.totals;
  if (!totals) return waiting("Searching…");
  const count = el("b", { id: "found" }, `${whole(search.found)} of ${countOf(totals.searched, "rollout")}`);
  const lacksText = params.match && totals.withText < totals.searched;
  const notes = [
    lacksText && `Only ${whole(totals.withText)} of them have their text here, so only those were searched.`,
    totals.note,
    run.pageNote,
  ];
  const again = () => {
    currentSearch = null;
    show("adjust");
  };
  return el(
    "div.toolbar.search-status",
    el("span", { role: "status" }, count, search.isPending && ` so far, with ${percent(search.progress)} searched`),
    search.isPending && el("i.spinner"),
    el("span.quiet.grow", notes.filter(Boolean).join(" ")),
    run.stored > (search.stored ??= run.stored) &&
      el("button.primary", { id: "again", type: "button", onclick: again }, "There are new rollouts: search again"),
  );
}

function scoreChips(rollout) {
  const chip =
    (kind) =>
    ([name, score]) =>
      el(`span.chip.${kind}`, el("span.name", kind === "check" ? `check ${name}` : name), el("b", number(score)));
  return [Object.entries(rollout.scores).map(chip("")), Object.entries(rollout.checks).map(chip("check"))];
}

function lengthText(rollout) {
  return [
    rollout.length != null && el("span.quiet", countOf(rollout.length, "token")),
    rollout.truncated && badge("cut off", "warning"),
  ];
}

function hitRow(row, run, params) {
  const href = groupLink(row, { group: row.group, rollout: row.id, ...textQuery(params) });
  return el(
    "article.card.hit",
    { "data-key": `${row.split} ${row.round} ${row.group} ${row.position}`, "data-item": true, "data-rollout": row.id },
    el(
      "header",
      el("a", { href, "data-open": true }, `Step ${whole(row.step)}, group ${row.group + 1}`),
      row.split === "eval" && badge("evaluation", "info"),
      el("span", el("span.quiet", "reward "), el("b", number(row.reward))),
      row.advantage != null &&
        el("span", el("span.quiet", "advantage "), el(`b.${toneOf(row.advantage)}`, signed(row.advantage))),
      ...[scoreChips(row), lengthText(row), labelButtons(run, row, row.step)],
    ),
    row.prompt && el("p.hit-prompt", markedText(row.prompt)),
    el(
      "pre.completion",
      row.excerpt == null
        ? el("span.quiet", "Its text is not here.")
        : row.excerpt.length
          ? markedText(row.excerpt)
          : el("span.quiet", "(empty)"),
    ),
    row.reason && el("p.reason", badge("audited", "accent"), row.reason),
  );
}

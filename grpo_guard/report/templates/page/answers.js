// Keeps what the source has answered, so that drawing a view again asks only for what has changed.
const PATIENCE_MS = 300; // a view waits this long for a slow answer, and is then drawn without it
const KEPT_ANSWERS = 120;
const answers = new Map();

const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

function keep(key, entry) {
  answers.delete(key);
  answers.set(key, entry);
  if (answers.size > KEPT_ANSWERS) answers.delete(answers.keys().next().value);
  return entry;
}

// The answer to a question, which is asked again once `version` differs.
function cached(question, params, version) {
  const key = JSON.stringify([question, params]);
  const known = answers.get(key);
  if (known?.version === String(version)) return keep(key, known).promise;
  const promise = source[question](params);
  promise.then(
    (answer) => answer.isPartial && answers.delete(key),
    (error) => error.isLost && answers.delete(key),
  );
  return keep(key, { version: String(version), promise }).promise;
}

// For a slow question: `isPending` at first, and then, with the view drawn again, a `value` or an `error`.
function eventually(question, params) {
  const key = JSON.stringify([question, params]);
  const known = answers.get(key);
  if (known && !known.error?.isLost) return keep(key, known);
  const entry = keep(key, { isPending: true });
  const settle = (outcome) => {
    Object.assign(entry, outcome, { isPending: false });
    if (!outcome.error?.isLost) show("refresh");
  };
  source[question](params).then(
    (value) => settle({ value }),
    (error) => settle({ error }),
  );
  return entry;
}

// What `make` gave the last time, while its `inputs` are the same objects.
function remembered(name, inputs, make) {
  const known = answers.get(name);
  const isSame =
    known?.inputs.length === inputs.length && known.inputs.every((input, index) => input === inputs[index]);
  return keep(name, isSame ? known : { inputs, value: make() }).value;
}

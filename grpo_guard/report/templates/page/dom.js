// Builds elements, and brings the page in line with a new tree without disturbing the reader.

// Users' text only ever enters the page here, as text nodes. `spec` is a tag with its classes, such as "p.quiet".
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const isShape = ["svg", "path", "circle", "line"].includes(tag);
  const node = isShape ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.filter(Boolean).join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  node.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on"))
      node[name] = node.handlers[name] = (event) => void value(event); // false would cancel it
    else if (value === true) node.setAttribute(name, "");
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child);
  }
  return node;
}

// For what our own templates have rendered, and so have escaped.
function rendered(spec, html) {
  const node = el(spec);
  node.innerHTML = html;
  return node;
}

// Changes only what differs, so that focus, selection, scrolling and open folds all survive an update.
// With `resetsFields`, a field loses what was typed into it, as it must when the reader has gone elsewhere.
function patch(parent, wanted, resetsFields) {
  const keyOf = (node) => node.dataset?.key ?? node.id ?? "";
  const unused = [...parent.childNodes];
  const kept = wanted.map((node) => {
    const position = unused.findIndex((old) => old.nodeName === node.nodeName && keyOf(old) === keyOf(node));
    if (position < 0) return node;
    const [old] = unused.splice(position, 1);
    patchNode(old, node, resetsFields);
    return old;
  });
  unused.forEach((node) => node.remove());
  kept.forEach((node, position) => {
    if (parent.childNodes[position] !== node) parent.insertBefore(node, parent.childNodes[position] ?? null);
  });
}

function patchNode(old, node, resetsFields) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
    return;
  }
  if (node.chartSpec) {
    old.chartSpec = node.chartSpec; // its chart draws itself
    return;
  }
  const valueChanged = old.getAttribute("value") !== node.getAttribute("value");
  for (const { name } of [...old.attributes]) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...old.handlers, ...node.handlers })) old[name] = node.handlers?.[name] ?? null;
  old.handlers = node.handlers;
  const value = node.value;
  patch(old, [...node.childNodes], resetsFields);
  if (old.type === "checkbox") old.checked = node.checked;
  else if (old.matches("select") && old.value !== value && (resetsFields || old !== document.activeElement))
    old.value = value;
  else if (old.matches("input") && (resetsFields || (valueChanged && old !== document.activeElement)))
    old.value = value;
}

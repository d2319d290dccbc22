// DOM helpers. Strings are only inserted as text nodes, so user-supplied text is never parsed as HTML.

const getElement = (id) => document.getElementById(id);

/** `selector` is a tag name with optional classes, such as "p.caption". Null children are skipped. */
function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

function createButton(onClick, ...children) {
  return Object.assign(createElement("button", ...children), { type: "button", onclick: onClick });
}

function createSwatch(color) {
  const swatch = createElement("i.swatch");
  swatch.style.background = color;
  return swatch;
}

/** Returns the children of a <dl>: one <dt> and <dd> pair per entry. */
function createDescriptionItems(valuesByLabel) {
  return Object.entries(valuesByLabel).map(([label, value]) =>
    createElement("div", createElement("dt", label), createElement("dd", value)),
  );
}

function createTable(headers, rows) {
  const createRow = (values, cellTagName) => {
    const cells = values.map((value) => createElement(cellTagName, value));
    cells.forEach((cell, i) => (cell.dataset.header = headers[i])); // narrow layouts show it beside the value
    return createElement("tr", cells);
  };
  const bodyRows = rows.map((values) => createRow(values, "td"));
  return createElement("table", createElement("thead", createRow(headers, "th")), createElement("tbody", bodyRows));
}

/** Replaces a card's canvas with `message`, and hides its controls. */
function showUnavailable(card, message) {
  card.classList.add("unavailable");
  card.querySelector("canvas").replaceWith(createElement("p.placeholder", message));
}

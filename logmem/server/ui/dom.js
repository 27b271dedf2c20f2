// Building elements. Strings only ever become text nodes, so stored text cannot become markup.

const LONGEST_SHOWN = 1200;

export function el(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "value") node.value = value ?? "";
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

export const button = (label, onclick, properties = {}) =>
  el("button", { type: "button", onclick, ...properties }, label);

// Isolated, so that right-to-left text or a direction mark cannot reorder what is around it.
export const name = (text) => el("bdi", {}, text);

export const empty = (title, ...advice) =>
  el("div.empty", {}, el("h3", {}, title), el("p", {}, advice));

export const failure = (error, retry) =>
  el("div.failure", { role: "alert" }, el("p", {}, sentence(error.message)), retry && button("Try again", retry));

export const sentence = (text) => text[0].toUpperCase() + text.slice(1).replace(/\.?$/, ".");

export const pretty = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export function when(time) {
  const shown = new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return el("time", { datetime: time, title: time }, shown);
}

export function content(value, base64, passage) {
  if (base64 != null) {
    return el("p.quiet", {}, `${((base64.replace(/=/g, "").length * 3) >> 2).toLocaleString()} bytes`);
  }
  const isMessage = typeof value?.role === "string" && typeof value.content === "string";
  const text = isMessage ? `${value.role}: ${value.content}` : pretty(value);
  const spec = typeof value === "string" || isMessage ? "p.content" : "pre.content";
  if (text.length <= LONGEST_SHOWN) return el(spec, { dir: "auto" }, text);
  const shown = el(spec, { dir: "auto" }, passage ? `…${passage}…` : `${text.slice(0, LONGEST_SHOWN)}…`);
  const all = button(`Show all ${text.length.toLocaleString()} characters`, () => {
    shown.textContent = text;
    all.remove();
  });
  return el("div", {}, shown, all);
}

export function lookUp(label, value, submit, action = "Show") {
  const input = el("input", { type: "search", value, "aria-label": label, placeholder: label, "data-id": label });
  const onsubmit = (event) => {
    event.preventDefault();
    submit(input.value || null);
  };
  return el("form.row", { onsubmit }, input, el("button", { "data-id": action }, action));
}

// Swaps a region's content, and keeps what the visitor had focused, opened or begun to type.
export function redraw(region, ...children) {
  const byId = (id) => region.querySelector(`[data-id="${CSS.escape(id)}"]`);
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const opened = [...region.querySelectorAll("details[open]")].map((node) => node.dataset.id);
  region.replaceChildren(...el("div", {}, ...children).childNodes);
  for (const id of opened) byId(id)?.setAttribute("open", "");
  if (!focused || focused === region) return;
  const twin = focused.dataset.id && byId(focused.dataset.id);
  if (twin && focused.tagName === "INPUT") {
    twin.value = focused.value;
    twin.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  }
  (twin || region).focus({ preventScroll: true });
}

export function announce(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  setTimeout(() => notice.textContent === text && notice.replaceChildren(), 5000);
}

// Building elements. Strings only ever become text nodes, so stored text cannot become markup.

const TYPING_PAUSE_MS = 200;

export function el(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "value") node.value = value ?? "";
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(3).filter((child) => child));
  return node;
}

export const button = (label, onclick, properties = {}) =>
  el("button", { type: "button", onclick, ...properties }, label);

// It is isolated, so that right-to-left text or a direction mark cannot reorder what is around it.
export const name = (text) => el("bdi", {}, text);

export const code = (text) => el("code", {}, text);

export const quiet = (...children) => el("p.quiet", {}, children);

export const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString()} ${count === 1 ? one : many}`;

export const empty = (title, ...advice) =>
  el("div.empty", {}, el("h3", {}, title), el("p", {}, advice));

export function failure(error, retry) {
  const sentence = error.message[0].toUpperCase() + error.message.slice(1).replace(/\.?$/, ".");
  const again = retry && button("Try again", retry);
  return el("div.failure", { role: "alert" }, el("p", {}, sentence), again);
}

export function when(time) {
  const shown = new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return el("time", { datetime: time, title: time }, shown);
}

export function field(label, value, properties = {}) {
  const named = { "aria-label": label, placeholder: label, "data-id": label };
  return el("input", { type: "search", dir: "auto", value, ...named, ...properties });
}

// A field that acts shortly after each key. An input method's unfinished word does not count.
export function typedField(label, value, act, properties = {}) {
  let timer;
  const later = (event) => {
    clearTimeout(timer);
    if (event.isComposing) return;
    timer = setTimeout(() => input.isConnected && act(input.value), TYPING_PAUSE_MS);
  };
  const input = field(label, value, { oninput: later, oncompositionend: later, ...properties });
  return input;
}

export function form(action, submit, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return el("form.row", { onsubmit }, fields, el("button", { "data-id": action }, action));
}

// A section whose content is asked for when it is first opened.
export function lazy(title, load, open = false) {
  const body = el("div.cards");
  const fill = () =>
    load().then(
      (made) => redraw(body, made),
      (error) => redraw(body, failure(error, fill)),
    );
  const ontoggle = ({ target }) => {
    if (!target.open || body.hasChildNodes()) return;
    body.append(quiet("Loading…"));
    fill();
  };
  return el("details", { open, ontoggle }, el("summary", {}, title), body);
}

// Swaps a region's content. The keyboard's place goes to the same control, or else to the region.
export function redraw(region, ...children) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  region.replaceChildren(...el("div", {}, ...children).childNodes);
  if (!focused || focused === region) return;
  const id = focused.dataset.id;
  const twin = id && region.querySelector(`[data-id="${CSS.escape(id)}"]`);
  (twin || region).focus({ preventScroll: true });
}

export function announce(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  setTimeout(() => notice.textContent === text && notice.replaceChildren(), 5000);
}

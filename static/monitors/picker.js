// The server holds the picker's logic. This sends it each click, in order, with the form as it then stands.

const form = document.getElementById("monitor-form");
let queue = Promise.resolve();
let waiting = 0;

function send(values, { target = "#picker", cursors } = {}) {
  waiting++;
  queue = queue
    .then(() => {
      const query = cursors ?? document.getElementById("picker")?.dataset.cursors ?? "";
      return htmx.ajax("POST", `${form.dataset.pickerUrl}?${query}`, { source: form, target, swap: "outerHTML", values });
    })
    .catch(() => {}) // shell.js tells the reader
    .then(() => waiting--);
}

function debounced(work) {
  let timer;
  return (...values) => {
    clearTimeout(timer);
    timer = setTimeout(work, 200, ...values);
  };
}

const search = debounced((side) => {
  const cursors = new URLSearchParams(document.getElementById("picker").dataset.cursors);
  cursors.delete(side);
  send({ do: "search" }, { cursors });
});

const suggest = debounced(async (box) => {
  const query = new URLSearchParams({ kind: box.name, integration: form.shown_integration.value, typed: box.value });
  const reply = await fetch(`${form.dataset.suggestionsUrl}?${query}`);
  if (reply.ok && !reply.redirected && box.list) box.list.innerHTML = await reply.text();
});

form.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-do]");
  if (button?.dataset.do === "page") send({ do: "page" }, { cursors: button.value.split("?")[1] ?? "" });
  else if (button) send({ do: button.dataset.do, value: button.value });
});

form.addEventListener("change", ({ target }) => {
  const verb = target.dataset.do;
  if (target.closest("[data-source]")) send({ do: "source" }, { target: "#job-steps", cursors: "" });
  else if (verb === "toggle") send({ do: target.checked ? "check" : "uncheck", value: target.value });
  else if (verb) send({ do: verb, value: target.value });
});

for (const type of ["input", "focusin"]) {
  form.addEventListener(type, ({ target }) => {
    if (target.matches("[data-typed]")) suggest(target);
    else if (type === "input" && target.dataset.search) search(target.dataset.search);
  });
}

form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("#picker input")) return;
  event.preventDefault();
  if (event.target.matches("[data-typed]")) send({ do: "add" });
});

form.addEventListener("submit", (event) => {
  if (!waiting) return;
  event.preventDefault();
  queue.then(() => form.requestSubmit(event.submitter));
});

// The title comes later in the form, and must not hold up the picker.
form.addEventListener("htmx:confirm", () => (form.noValidate = true));
form.addEventListener("htmx:beforeRequest", () => (form.noValidate = false));

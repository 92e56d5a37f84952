const form = document.getElementById("filter");
const search = form.querySelector("[type=search]");
const boxes = [...form.querySelectorAll("[type=checkbox]")];
const cases = [...document.querySelectorAll(".case")].map((element) => ({
  element,
  text: [...element.querySelectorAll(".id, .why, .finding")].map((part) => part.textContent).join(" ").toLowerCase(),
  tile: document.querySelector(`.tile[href="#${element.querySelector(".body").id}"]`),
}));

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  const statuses = boxes.filter((box) => box.checked).map((box) => box.value);
  let shown = 0;
  for (const { element, text, tile } of cases) {
    element.hidden = !statuses.includes(element.dataset.status) || !words.every((word) => text.includes(word));
    tile.classList.toggle("faded", element.hidden);
    shown += !element.hidden;
  }
  form.querySelector("output").value = shown < cases.length ? `${shown} of ${cases.length} shown` : "";
}

// A link must reach its case even if that is filtered out, or the browser does not unfold a link's target itself.
function reveal(hash) {
  const body = document.getElementById(hash.slice(1));
  const element = body?.closest(".case");
  if (!element) return;
  if (element.hidden) {
    form.reset();
    filter();
  }
  element.open = true;
  body.scrollIntoView();
}

for (const input of [search, ...boxes]) input.hidden = false;
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
for (const { tile } of cases) tile.addEventListener("click", () => reveal(tile.hash));
reveal(location.hash);

const [search, verdict, set, matches, more] = ["search", "verdict-filter", "set-filter", "matches", "more"].map(
  (id) => document.getElementById(id),
);
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
// Only the data is searched, so that "answer" or "base" does not match every row's labels.
const rows = [...document.querySelectorAll("#replies tbody tr")].map((row) => ({
  row,
  text: fold([...row.querySelectorAll("p, bdi")].map((part) => part.textContent).join(" ")),
}));
const PAGE = 50;
let room = PAGE;

function show() {
  const words = fold(search.value).split(/\s+/);
  let found = 0;
  for (const { row, text } of rows) {
    const wanted =
      (!verdict.value || row.dataset.verdict === verdict.value) &&
      (!set.value || row.dataset.set === set.value) &&
      words.every((word) => text.includes(word));
    row.hidden = !wanted || ++found > room;
  }
  matches.textContent = `${found.toLocaleString("en")} of ${rows.length.toLocaleString("en")} replies match`;
  more.hidden = found <= room;
}

for (const control of [search, verdict, set]) {
  control.addEventListener("input", () => {
    room = PAGE;
    show();
  });
}
more.addEventListener("click", () => {
  room *= 4;
  show();
});
show();

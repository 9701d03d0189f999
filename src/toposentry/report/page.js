// Searches, filters and sorts each list on the page, and shows it in parts so that a long one stays quick.
// Without this script, the page shows every item in its first order.
document.documentElement.classList.add("js");

const PART = 60;
const searchable = (text) => text.normalize("NFKC").toLowerCase();

function setUp(list) {
  const find = (selector) => list.querySelector(selector);
  const [box, more, clear] = [find("[data-items]"), find("[data-more]"), find("[data-clear]")];
  const [search, sort, status] = [find("[type=search]"), find("[data-sort]"), find("[role=status]")];
  const filters = [...list.querySelectorAll("[data-filter]")];
  const items = [...box.children].map((node) => ({
    node,
    name: searchable((node.querySelector("[data-name]") ?? node).textContent),
  }));
  let [matches, byName] = [items, null];

  function showNextPart() {
    const nodes = matches.slice(box.childElementCount, box.childElementCount + PART).map((item) => item.node);
    box.append(...nodes);
    more.hidden = box.childElementCount === matches.length;
    if (status) status.textContent = describe();
    return nodes[0];
  }

  function describe() {
    const noun = list.dataset.list;
    const total = `${matches.length.toLocaleString("en")} ${noun}${matches.length === 1 ? "" : "s"}`;
    if (!matches.length) return `No ${noun} matches.`;
    return `Showing ${more.hidden ? "" : `${box.childElementCount.toLocaleString("en")} of `}${total}.`;
  }

  function sortedByName() {
    const { compare } = new Intl.Collator("en", { numeric: true });
    return (byName ??= items.toSorted((first, second) => compare(first.name, second.name)));
  }

  function update() {
    const words = searchable(search.value).split(/\s+/).filter(Boolean);
    const chosen = filters.filter((filter) => filter.selectedIndex > 0);
    matches = (sort?.value === "name" ? sortedByName() : items).filter(
      ({ node, name }) =>
        words.every((word) => name.includes(word)) &&
        chosen.every((filter) => node.dataset[filter.dataset.filter] === filter.value),
    );
    box.replaceChildren();
    clear.hidden = !words.length && !chosen.length;
    showNextPart();
  }

  find(".controls")?.addEventListener("input", update);
  clear?.addEventListener("click", () => {
    search.value = "";
    for (const filter of filters) filter.selectedIndex = 0;
    update();
    search.focus();
  });
  more.addEventListener("click", () => {
    // A keyboard user goes on from the first new item.
    const first = showNextPart();
    first.tabIndex = -1;
    first.focus();
  });
  find("[data-reveal]")?.addEventListener("change", ({ target }) => {
    for (const input of items.map(({ node }) => node.querySelector(".picture input"))) {
      if (input) input.checked = target.checked;
    }
  });
  box.replaceChildren();
  showNextPart();
  box.classList.add("ready");
}

document.addEventListener("DOMContentLoaded", () => document.querySelectorAll("[data-list]").forEach(setUp));

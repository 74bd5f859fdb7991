const byId = (id) => document.getElementById(id);
const TABLES = JSON.parse(byId("tables").textContent);

function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function save(address, name) {
  Object.assign(document.createElement("a"), { href: address, download: name }).click();
}

async function saveTable(path) {
  const text = await unpacked(TABLES[path].csv);
  const name = path.replace(/^results\/(compare\/)?|metrics\//g, "").replaceAll("/", "_");
  // The byte order mark makes Excel read UTF-8.
  const file = new Blob([/[^\0-\x7f]/.test(text) ? "\ufeff" : "", text], { type: "text/csv" });
  save(URL.createObjectURL(file), TABLES[path].omission ? name.replace(/\.csv$/, "_some_checkpoints.csv") : name);
}

function enlarge(figure) {
  const copy = figure.cloneNode(true);
  copy.removeAttribute("id");
  copy.querySelector("a.show").replaceWith(copy.querySelector("img"));
  byId("viewer").lastElementChild.replaceChildren(copy);
  byId("viewer").showModal();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (event.target === byId("viewer")) byId("viewer").close();
  if (!link?.isConnected) return;
  const target = link.hash && byId(decodeURIComponent(link.hash.slice(1)));
  if (link.dataset.table) saveTable(link.dataset.table);
  else if (link.dataset.image) save(link.closest("figure").querySelector("img").src, link.dataset.image);
  else if (link.classList.contains("show")) enlarge(target);
  else {
    byId("viewer").close();
    target?.closest("details")?.setAttribute("open", "");
    return;
  }
  event.preventDefault();
});
addEventListener("popstate", () => byId("viewer").close());

// Whatever comes from the server is set as text, never as markup.
const byId = (id) => document.getElementById(id);
const number = (value, digits = 0) =>
  value == null ? "–" : value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const percent = (share) => (share == null ? "–" : `${number(100 * share, 1)}%`);

const CHARTS = [
  ["events_per_second", "Events a second", 0],
  ["lag", "Lag, in messages", 0],
  ["publish_age", "Seconds since the newest version", 1],
  ["served_recall", "Logged recall@20 of the served list", 3],
  ["recall", "Logged recall@20 of retrieval", 3],
  ["served_new_share", "Share of served slots under a day old", 2],
  ["auc", "AUC", 3],
  ["auc_in_request", "AUC within a request", 3],
  ["pcoc", "Predicted over true watch time", 2],
];
const FATES = ["accepted", "duplicate", "filtered", "too_late", "rejected"];
let user = null;

async function ask(path, query = {}) {
  const token = byId("token").value;
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { headers });
  byId("login").hidden = response.status !== 401;
  const body = await response.json();
  if (!response.ok) throw new Error(response.status === 401 ? "This server needs its token." : body.detail);
  return body;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function fill(id, rows) {
  byId(id).replaceChildren(...rows.map((row) => element("tr", ...row.map((cell) => element("td", cell)))));
}

function chart(timeline, [name, title, digits]) {
  const figure = byId("chart").content.cloneNode(true);
  const notes = timeline.filter((note) => note[name] != null);
  const values = notes.map((note) => note[name]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const span = notes.length > 1 ? notes.at(-1).at - notes[0].at : 0;
  const floor = digits < 2 ? 0 : low;
  const point = (note) => [(100 * (note.at - notes[0].at)) / span, 95 - (90 * (note[name] - floor)) / (high - floor || 1)];
  figure.querySelector("figcaption").textContent = title;
  figure.querySelector("b").textContent = number(values.at(-1), digits);
  if (span) {
    const period = span < 120 ? `${number(span)} s` : `${number(span / 60)} min`;
    figure.querySelector("small").textContent = `${number(low, digits)} to ${number(high, digits)} in ${period}`;
    figure.querySelector("polyline").setAttribute("points", notes.map(point).join(" "));
  }
  return figure;
}

function showStatus({ version, pinned, trouble, trainer, timeline }) {
  const state = [version ? `serving version ${version}` : "no version yet", trainer?.running ? "trainer running" : "no trainer running"];
  if (trainer) state.push(`${number(trainer.users)} users`, `${number(trainer.items)} items`);
  byId("state").textContent = state.join(" · ");
  const alerts = [trouble, pinned && `The weights are those of version ${pinned}.`, ...Object.values(trainer?.alerts ?? {})];
  byId("alerts").replaceChildren(...alerts.filter(Boolean).map((alert) => element("li", alert)));
  byId("charts").replaceChildren(...CHARTS.map((which) => chart(timeline, which)));
  const row = (fate) => [fate.replace("_", " "), number(trainer[fate]), percent(trainer[fate] / (trainer.events_read || 1))];
  fill("fates", trainer ? FATES.map(row) : []);
}

async function showUser() {
  try {
    // Items have no title if a feature of users has taken that name.
    const list = ask("recommend", { user_id: user, fields: "title" }).catch(() => ask("recommend", { user_id: user }));
    const [history, best] = await Promise.all([ask("history", { user_id: user }), list]);
    const latest = history.items.slice(-12).reverse().join(", ");
    byId("history").textContent = latest ? `Watched, newest first: ${latest}` : "No watches are known, so this is what is popular.";
    const row = (item) => [item.item_id, item.title ?? "", number(item.score, 2), percent(item.watch_probability), number(item.expected_watch_seconds, 1)];
    fill("items", best.items.map(row));
  } catch (error) {
    byId("history").textContent = error.message;
    fill("items", []);
  }
}

async function update() {
  try {
    showStatus(await ask("status"));
  } catch (error) {
    byId("alerts").replaceChildren(element("li", error instanceof TypeError ? "The server does not answer." : error.message));
  }
  if (user !== null) await showUser();
}

for (const form of ["lookup", "login"]) {
  byId(form).addEventListener("submit", (event) => {
    event.preventDefault();
    user = byId("user").value || null;
    update();
  });
}
(async function repeat() {
  await update();
  setTimeout(repeat, 2000);
})();

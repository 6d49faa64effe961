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
const REFRESH_EVERY = 2000, PATIENCE = 5000; // milliseconds
const HISTORY_SHOWN = 12;
let user = null;
let statusAt = null;

async function ask(path, query = {}) {
  const token = byId("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("The token has a character that no token can have, such as a curly quote.");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const options = { headers, signal: AbortSignal.timeout(PATIENCE) };
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  byId("login").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(token ? "That token is wrong." : "This server needs its token.");
  const body = await response.json();
  if (!response.ok) throw new Error(body.detail);
  return body;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// What has not changed is left alone, so that text in it stays selected.
function show(parent, children) {
  children.forEach((child, n) => {
    const old = parent.childNodes[n];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) {
      if (child.nodeName === "TR") show(old, [...child.childNodes]);
      else old.replaceWith(child);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const say = (id, text) => show(byId(id), [new Text(text)]);
const fill = (id, rows) => show(byId(id), rows.map((row) => element("tr", ...row.map((cell) => element("td", cell)))));
const raise = (alerts) => show(byId("alerts"), alerts.filter(Boolean).map((alert) => element("li", alert)));

function chart(timeline, present, [name, title, digits]) {
  const figure = byId("chart").content.firstElementChild.cloneNode(true);
  const notes = timeline.filter((note) => note[name] != null);
  const values = notes.map((note) => note[name]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const span = notes.length > 1 ? notes.at(-1).at - notes[0].at : 0;
  const floor = digits < 2 ? 0 : low;
  const point = (note) => [(100 * (note.at - notes[0].at)) / span, 95 - (90 * (note[name] - floor)) / (high - floor || 1)];
  figure.querySelector("figcaption").textContent = title;
  figure.querySelector("b").textContent = number(present[name], digits);
  if (span) {
    const period = span < 120 ? `${number(span)} s` : `${number(span / 60)} min`;
    figure.querySelector("small").textContent = `${number(low, digits)} to ${number(high, digits)} in ${period}`;
    figure.querySelector("polyline").setAttribute("points", notes.map(point).join(" "));
  }
  return figure;
}

function showStatus({ version, pinned, alerts, present, trainer, timeline }) {
  const state = [version ? `serving version ${version}` : "no version yet", trainer?.running ? "trainer running" : "no trainer running"];
  if (trainer) state.push(`${number(trainer.users)} users`, `${number(trainer.items)} items`);
  say("state", state.join(" · "));
  raise([pinned && `The weights are those of version ${pinned}.`, ...alerts]);
  show(byId("charts"), CHARTS.map((which) => chart(timeline, present, which)));
  const row = (fate) => [fate.replace("_", " "), number(trainer[fate]), percent(trainer[fate] / (trainer.events_read || 1))];
  fill("fates", trainer ? FATES.map(row) : []);
}

function showNoStatus(reason) {
  const since = statusAt && ` What is shown is ${number((Date.now() - statusAt) / 1000)} s old.`;
  raise([reason + (since ?? "")]);
  say("state", "not connected");
  for (const figure of document.querySelectorAll("#charts b")) figure.textContent = number(null);
}

function historyOf(items) {
  if (!items.length) return "No watches of this user are known. Check the id if you expected some.";
  const more = items.length > HISTORY_SHOWN ? `, and ${items.length - HISTORY_SHOWN} earlier ones` : "";
  return `Watched, newest first: ${items.slice(-HISTORY_SHOWN).reverse().join(", ")}${more}`;
}

async function showUser(asked) {
  // Items have no title if a feature of users has taken that name.
  const list = ask("recommend", { user_id: asked, fields: "title" }).catch(() => ask("recommend", { user_id: asked }));
  const [text, items] = await Promise.all([ask("history", { user_id: asked }), list]).then(
    ([history, best]) => [historyOf(history.items), best.items],
    (error) => [error.message, []],
  );
  if (asked !== user) return; // Another user has been looked up meanwhile.
  const row = (item) => [item.item_id, item.title ?? "", number(item.score, 2), percent(item.watch_probability), number(item.expected_watch_seconds, 1)];
  say("history", text);
  fill("items", items.map(row));
}

async function update() {
  const looking = user === null || showUser(user);
  try {
    showStatus(await ask("status"));
    statusAt = Date.now();
  } catch (error) {
    showNoStatus(error.message);
  }
  await looking;
}

for (const form of ["lookup", "login"]) {
  byId(form).addEventListener("submit", (event) => {
    event.preventDefault();
    user = byId("user").value || null;
    say("history", user === null ? "" : "Looking up…");
    fill("items", []);
    update();
  });
}
(async function repeat() {
  await update();
  setTimeout(repeat, REFRESH_EVERY);
})();

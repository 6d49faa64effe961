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
let statusAt = null;
let feeds = [];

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

const withProperties = Object.assign;
const row = (cells, tag = "td") => element("tr", ...cells.map((cell) => element(tag, ...[cell].flat())));
const table = (titles, rows) => element("table", element("thead", row(titles, "th")), element("tbody", ...rows.map((cells) => row(cells))));
const joined = (nodes) => nodes.flatMap((node, n) => (n ? [" · ", node] : [node]));

// What has not changed is left alone, so that text in it stays selected, and what was unfolded stays so.
function show(parent, children) {
  children.forEach((child, n) => {
    const old = parent.childNodes[n];
    if (old?.open && child.nodeName === "DETAILS") child.open = true;
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) show(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const say = (id, text) => show(byId(id), [new Text(text)]);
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

function trainerState(trainer) {
  if (!trainer?.running) return "no trainer running";
  const isSilent = "report_age" in trainer && trainer.events_per_second === null;
  return isSilent ? `trainer silent for ${number(trainer.report_age)} s` : "trainer running";
}

function rejectionsOf(trainer) {
  const reasons = Object.entries(trainer.rejections ?? {});
  if (reasons.length) return table(["reason", "since the trainer started"], reasons.map(([reason, count]) => [reason, number(count)]));
  return element("p", trainer.rejected + trainer.too_late ? "None since the trainer started. Earlier ones are in its dead-letters.jsonl." : "No event has been rejected.");
}

function showStatus(status) {
  const { version, pinned, alerts, present, trainer, timeline } = status;
  const state = [version ? `serving version ${version}` : "no version yet", trainerState(trainer)];
  if (trainer) state.push(`${number(trainer.users)} users`, `${number(trainer.items)} items`);
  say("state", state.join(" · "));
  raise([pinned && `The weights are those of version ${pinned}.`, ...alerts]);
  show(byId("charts"), CHARTS.map((which) => chart(timeline, present, which)));
  const fate = (name) => row([name.replace("_", " "), number(trainer[name]), percent(trainer[name] / (trainer.events_read || 1))]);
  show(byId("fates"), trainer ? FATES.map(fate) : []);
  show(byId("rejections"), trainer ? [rejectionsOf(trainer)] : []);
  feeds = status.feeds;
  showFeeds();
}

function showNoStatus(reason) {
  const since = statusAt && ` What is shown is ${number((Date.now() - statusAt) / 1000)} s old.`;
  raise([reason + (since ?? "")]);
  say("state", "not connected");
  for (const figure of document.querySelectorAll("#charts b")) figure.textContent = number(null);
}

// What is looked up stands after the # of the address, so that items can be links and the browser can go back.
const wanted = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const addressOf = (query) => `#${new URLSearchParams(query)}`;

function showFeeds() {
  show(byId("feed"), [new Option("no feed", ""), ...feeds.map((name) => new Option(`feed: ${name}`, name))]);
  byId("feed").value = wanted().feed ?? "";
  byId("feed").hidden = !feeds.length || byId("kind").value !== "user";
}

function link(id, titles) {
  return withProperties(element("a", titles.get(id) ?? id), { href: addressOf({ item_id: id }), title: id });
}

// An item's title, with its id and perhaps a remark below it.
function described(id, titles, remark = []) {
  const below = [...(titles.has(id) ? [id, remark.length ? " · " : ""] : []), ...remark];
  return [link(id, titles), element("small", ...below)];
}

function watchesOf(known, watches, titles) {
  if (!known) return [element("p", "The model knows nothing of this user, so they get a new user's list. Check the id if you expected more.")];
  if (!watches.length) return [element("p", "The model knows this user, but no watch of theirs.")];
  const links = watches.map((id) => link(id, titles));
  const earlier = links.splice(HISTORY_SHOWN);
  const parts = [element("p", "Watched, newest first: ", ...joined(links))];
  if (earlier.length) parts.push(element("details", element("summary", `${earlier.length} earlier`), element("p", ...joined(earlier))));
  return parts;
}

function userView({ known, watches, items }, titles) {
  const why = ({ because: [closest] }) => (closest ? ["most like ", element("q", link(closest, titles))] : ["chosen without any watch to go by"]);
  const cells = (item) => [described(item.item_id, titles, why(item)), percent(item.watch_probability), number(item.expected_watch_seconds, 1), number(item.score, 2)];
  const list = table(["item, and the watch that it is most like", "watch probability", "expected seconds", "retrieval score"], items.map(cells));
  return [
    element("div", ...watchesOf(known, watches, titles)),
    element("h3", "Recommended now"),
    items.length ? withProperties(list, { className: "scores" }) : element("p", "No item is left to recommend."),
  ];
}

function itemView({ attributes, items }, titles) {
  if (!attributes) return [element("p", "The model knows no item with this id.")];
  const { available, ...rest } = attributes;
  const given = Object.entries(rest).filter(([, value]) => value !== null);
  const rows = given.map(([name, value]) => row([name, [value].flat().join(", ")]));
  const similar = items.map((item) => [described(item.item_id, titles), number(item.similarity, 2)]);
  return [
    element("p", available ? "This item can be recommended." : "This item is withdrawn, so it is not recommended."),
    withProperties(element("table", element("tbody", ...rows)), { id: "attributes" }),
    element("h3", "Similar items"),
    similar.length ? table(["item", "similarity"], similar) : element("p", "The model has learned too little of it to tell."),
  ];
}

async function showLookup() {
  const address = location.hash, { item_id, user_id, feed } = wanted();
  if (!item_id && !user_id) return show(byId("found"), []);
  const [answer, view] = item_id ? [ask("page/item", { item_id }), itemView] : [ask("page/user", feed ? { user_id, feed } : { user_id }), userView];
  const parts = await answer.then(
    ({ results: [found] }) => view(found, new Map(found.titles)),
    (error) => [element("p", error.message)],
  );
  if (address === location.hash) show(byId("found"), parts); // Otherwise another has been looked up meanwhile.
}

function followAddress() {
  const { item_id, user_id } = wanted();
  byId("kind").value = item_id ? "item" : "user";
  byId("id").value = item_id ?? user_id ?? "";
  showFeeds();
  show(byId("found"), [element("p", "Looking up…")]);
  showLookup();
}

async function update() {
  const looking = showLookup();
  try {
    showStatus(await ask("status"));
    statusAt = Date.now();
  } catch (error) {
    showNoStatus(error.message);
  }
  await looking;
}

function lookUp(event) {
  event.preventDefault();
  const [id, feed] = [byId("id").value, byId("feed").value];
  history.pushState(null, "", addressOf(byId("kind").value === "item" ? { item_id: id } : { user_id: id, feed }));
  followAddress();
}

addEventListener("hashchange", followAddress);
byId("lookup").addEventListener("submit", lookUp);
byId("feed").addEventListener("change", lookUp);
byId("kind").addEventListener("change", showFeeds);
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  update();
});
followAddress();
(async function repeat() {
  await update();
  setTimeout(repeat, REFRESH_EVERY);
})();

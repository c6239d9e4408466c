const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = data.tokens.length;
const heads = [...byId("heads").querySelectorAll("button")];
const tokens = [...byId("tokens").querySelectorAll("button")];
const chosen = { head: data.head, token: count - 1 };
let kept = null; // the token last clicked or reached by a key
const ATTENDED = 5;
const LABEL = 15; // pixels, which a row or a column needs for its label
const LARGEST_CELL = 34;
const labels = ["rows", "columns"].map((id) => [...byId(id).children]);
const MAX_SURPRISE = 16; // bits, at which an underline is solid

const lastSeen = (token) => (data.causal ? token : count - 1);
const predicts = data.predictions.some((likeliest) => likeliest.length);

// Each head's weights, row by row. Under a causal mask, that is only the lower triangle.
const bytes = atob(byId("weights").textContent);
function weight(head, from, to) {
  if (!data.causal) return stored(bytes, (head * count + from) * count + to);
  return to > from ? 0 : stored(bytes, (head * count * (count + 1) + from * (from + 1)) / 2 + to);
}

// Where there are more tokens than pixels, a pixel shows its largest weight: thin lines survive.
function draw(canvas, head, size) {
  canvas.width = canvas.height = size;
  const largest = new Float32Array(size * size).fill(-1);
  const pixel = (token) => Math.floor((token * size) / count);
  for (let from = 0; from < count; from++) {
    for (let to = 0; to <= lastSeen(from); to++) {
      const at = pixel(from) * size + pixel(to);
      largest[at] = Math.max(largest[at], weight(head, from, to));
    }
  }
  const image = new ImageData(size, size);
  largest.forEach((share, at) => {
    image.data.set(share < 0 ? [240, 240, 240, 255] : [...colour(share), 255], 4 * at);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function fill(table, rows) {
  table.replaceChildren();
  for (const [text, share, place] of rows) {
    const row = table.insertRow();
    row.insertCell().append(isolated(text));
    if (place !== undefined) row.insertCell().append(`position ${place}`);
    row.insertCell().append(percent(share));
  }
}

function mark(buttons, index) {
  buttons.forEach((button, n) => {
    button.setAttribute("aria-checked", n === index);
    button.tabIndex = n === index ? 0 : -1;
  });
}

function bits(token) {
  return `${data.surprise[token].toFixed(2)} bits of surprise`;
}

function chooseToken(token) {
  chosen.token = token;
  mark(tokens, token);
  const shares = tokens.map((_, to) => weight(chosen.head, token, to));
  tokens.forEach(({ style }, to) => {
    style.background = to > lastSeen(token) ? "#f0f0f0" : `rgb(${colour(shares[to])})`;
    style.color = to > lastSeen(token) ? "#666" : shares[to] > 0.5 ? "#fff" : "#000";
  });
  byId("place").textContent = token;
  byId("token").textContent = data.tokens[token];
  const unscored = data.causal ? "the first, which nothing predicts" : "no text, so no surprise";
  if (predicts) byId("surprise").textContent = data.surprise[token] === null ? unscored : bits(token);
  const seen = shares.slice(0, lastSeen(token) + 1).map((share, to) => [data.tokens[to], share, to]);
  const shown = seen.filter(([, share]) => share >= 0.0005).sort((a, b) => b[1] - a[1]);
  fill(byId("attended"), shown.slice(0, ATTENDED));
  fill(byId("predicted"), data.predictions[token]);
  const next = token + 1;
  if (data.causal && predicts) {
    byId("followed").replaceChildren(
      ...(next < count
        ? ["What follows is ", isolated(data.tokens[next]), `, with ${bits(next)}.`]
        : ["The text ends here."]),
    );
  }
  labels[0].forEach((label, n) => label.classList.toggle("chosen", n === token));
  Object.assign(byId("row").style, { top: `${(100 * token) / count}%`, height: `${100 / count}%` });
}

function chooseHead(head) {
  chosen.head = head;
  mark(heads, head);
  byId("head-name").textContent = heads[head].title;
  byId("map-name").textContent = heads[head].title.toLowerCase();
  byId("cell").textContent = "Point at a cell, or tap it, for its weight.";
  draw(byId("large"), head, count);
  chooseToken(chosen.token);
}

// Every token gets its label. Where they do not fit, the map scrolls, or shrinks and labels some.
function layOut() {
  const margin = Math.max(byId("rows").offsetWidth, byId("corner").offsetWidth);
  const fitting = (byId("whole").clientWidth - margin - 20) / count;
  const isShrunk = byId("fit").checked;
  const cell = Math.min(LARGEST_CELL, isShrunk ? fitting : Math.max(LABEL, Math.floor(fitting)));
  const every = Math.ceil(LABEL / cell);
  byId("zoom").hidden = fitting >= LABEL;
  byId("map").style.setProperty("--cell", `${cell}px`);
  for (const axis of labels) {
    // From the middle of each group, so that the first and last labels are not cut off.
    const isShown = (n) => n % every === Math.floor(every / 2) && n + every / 2 <= count;
    axis.forEach((label, n) => label.classList.toggle("skipped", !isShown(n)));
  }
}

// Scrolls the map alone, and not the page, to a token's row.
function reveal(token) {
  const map = byId("map");
  const [row, top] = [labels[0][token], byId("corner")].map((e) => e.getBoundingClientRect());
  const bottom = map.getBoundingClientRect().top + map.clientHeight;
  map.scrollTop += Math.max(0, row.bottom - bottom) + Math.min(0, row.top - top.bottom);
}

function pointAtCell({ clientX, clientY }) {
  const { left, top, width } = byId("large").getBoundingClientRect();
  const place = (offset) => Math.min(count - 1, Math.max(0, Math.floor((count * offset) / width)));
  const [from, to] = [place(clientY - top), place(clientX - left)];
  point(from);
  // The text above the map may have wrapped anew, and the map must stay under the pointer.
  scrollBy(0, byId("large").getBoundingClientRect().top - top);
  const how =
    to > lastSeen(from)
      ? " cannot see the later "
      : ` gives ${percent(weight(chosen.head, from, to))} of its attention to `;
  byId("cell").replaceChildren(isolated(data.tokens[from]), how, isolated(data.tokens[to]));
  return from;
}

// Each group is one stop for Tab, and keys move within it.
function listen(buttons, choose, across, down) {
  const moves = { ArrowLeft: -across, ArrowRight: across, ArrowUp: -down, ArrowDown: down };
  buttons.forEach((button, n) => {
    button.addEventListener("click", () => choose(n));
    button.addEventListener("keydown", (event) => {
      const target = { Home: 0, End: buttons.length - 1 }[event.key] ?? n + moves[event.key];
      if (Number.isNaN(target) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      if (!buttons[target]) return;
      choose(target);
      buttons[target].focus();
    });
  });
}

// Only a pointer that moves chooses, so one at rest does not undo the keys when the page scrolls.
function point(token) {
  if (token === chosen.token || !tokens[token]) return;
  chooseToken(token);
  if (tokens.includes(document.activeElement)) tokens[token].focus({ preventScroll: true });
}

function keep(token) {
  chooseToken((kept = token));
  reveal(token);
}

listen(heads, chooseHead, 1, data.heads);
listen(tokens, keep, byId("tokens").dir === "rtl" ? -1 : 1, 1);
tokens.forEach((button, n) => {
  button.addEventListener("pointermove", () => point(n));
  const strength = Math.min(1, (data.surprise[n] ?? 0) / MAX_SURPRISE);
  button.style.borderBottomColor = `rgb(230 120 0 / ${strength})`;
});
byId("large").addEventListener("pointermove", pointAtCell);
byId("large").addEventListener("click", (event) => (kept = pointAtCell(event)));
byId("fit").addEventListener("change", layOut);
addEventListener("resize", layOut);
for (const id of ["tokens", "large"]) byId(id).addEventListener("pointerleave", () => point(kept));
heads.forEach((button, n) => {
  draw(button.firstChild, n, Math.min(count, Math.max(16, button.clientWidth)));
});
chooseHead(chosen.head);
layOut();
byId("tokens").scrollTop = byId("tokens").scrollHeight; // to the chosen token, which is the last

// The page of `lm serve`. All that the model or the user writes goes in as textContent.

const RUNNERS_UP = 5;
const BANDS = [0.5, 0.1, 0.01]; // of probability, as in the legend
const MODES = {
  chat: { label: "Chat", intro: "Write a message, and the model replies." },
  answer: { label: "Answer one text", intro: "The model answers each text on its own." },
  continue: { label: "Continue text", intro: "Begin a text, and the model continues it." },
};
const HINT = "Point at a token, tap it, or Tab to it and use the arrow keys.";

const $ = (id) => document.getElementById(id);
const ranks = new WeakMap(); // from a token's element to its probability and runners-up
let key = "";
let history = []; // the turns that the model still gets, each with its element
let running = null; // the AbortController of the request under way

function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

// The server

async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (!response.ok) throw failure((await response.json()).error);
  return response;
}

function failure({ message, code }) {
  return Object.assign(new Error(message), { code });
}

async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (pending + part.value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error);
      yield* chunk.choices;
    }
  }
  throw new Error("The server stopped in the middle of its answer.");
}

// Each token of a chunk, from either endpoint, as its spelling, log-probability and runners-up.
function tokensOf({ logprobs }) {
  if (logprobs.content) {
    return logprobs.content.map(({ token, logprob, top_logprobs }) => {
      return { token, logprob, best: top_logprobs.map((each) => [each.token, each.logprob]) };
    });
  }
  return logprobs.tokens.map((token, n) => {
    const best = Object.entries(logprobs.top_logprobs[n]).sort((a, b) => b[1] - a[1]);
    return { token, logprob: logprobs.token_logprobs[n], best: best.slice(0, RUNNERS_UP) };
  });
}

async function ask(mode, text, signal) {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const shared = {
    stream: true,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    seed: number("seed"),
  };
  if (mode === "continue") {
    const body = { ...shared, prompt: text, raw: true, logprobs: RUNNERS_UP };
    return request("v1/completions", body, signal);
  }
  // The server refuses a conversation that outgrows the context, so the oldest turns go here.
  for (let first = 0; ; first += 2) {
    const turns = [...history.slice(first), { role: "user", content: text }];
    const messages = turns.map(({ role, content }) => ({ role, content }));
    try {
      const body = { ...shared, messages, logprobs: true, top_logprobs: RUNNERS_UP };
      const response = await request("v1/chat/completions", body, signal);
      forget(first);
      return response;
    } catch (error) {
      if (error.code !== "context_length_exceeded" || first >= history.length) throw error;
    }
  }
}

function forget(count) {
  for (const turn of history.splice(0, count)) turn.element.classList.add("dropped");
  if (count) $("status").textContent = "The faded turns no longer fit the model's context.";
}

// The conversation

async function send() {
  const mode = $("mode").value;
  const text = $("prompt").value;
  if (!text.trim() && mode !== "continue") return;
  const asked = element("div", "turn user", text);
  const reply = element("div", "turn reply");
  asked.dir = reply.dir = "auto";
  if (mode === "continue") reply.append(element("span", "given", text));
  const shown = mode === "continue" ? [reply] : [asked, reply];
  follow(() => $("turns").append(...shown), true);
  $("prompt").value = $("status").textContent = "";
  setRunning(new AbortController());

  const written = { text: "" };
  try {
    const reason = await stream(await ask(mode, text, running.signal), reply, written);
    if (reason === "length") note(reply, "It reached the limit of tokens, or filled the context.");
  } catch (error) {
    if (error.name === "AbortError") {
      note(reply, "You stopped it.");
    } else {
      $("status").textContent = explained(error);
      if (!written.text) {
        for (const each of shown) each.remove();
        $("prompt").value ||= text;
      }
    }
  }
  if (mode === "chat" && mode === $("mode").value && reply.isConnected) {
    history.push({ role: "user", content: text, element: asked });
    history.push({ role: "assistant", content: written.text, element: reply });
  }
  setRunning(null);
}

// A character may take several tokens. It is shown once it is whole, with their joint probability.
async function stream(response, reply, written) {
  let tokens = [];
  let reason = null;
  for await (const choice of choicesOf(response)) {
    const text = choice.text ?? choice.delta.content;
    tokens.push(...tokensOf(choice));
    reason = choice.finish_reason;
    if (!text) continue;
    written.text += text;
    follow(() => reply.append(tokenElement(text, tokens, reply)));
    tokens = [];
  }
  return reason;
}

function tokenElement(text, tokens, reply) {
  if (!tokens.length) return text;
  const probability = Math.exp(tokens.reduce((sum, each) => sum + each.logprob, 0));
  const band = BANDS.filter((least) => probability <= least).length;
  const made = element("span", `token p${band}`, text);
  ranks.set(made, { probability, ...tokens[0] });
  if ($("colour").checked && !reply.querySelector("[tabindex]")) made.tabIndex = 0;
  return made;
}

function note(reply, text) {
  follow(() => reply.append(element("p", "ending", text)));
}

// Keeps the newest text in view, unless the reader has scrolled away from it.
function follow(change, always = false) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd || always) view.scrollTop = view.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  $("turns").ariaBusy = String(Boolean(running));
}

function explained(error) {
  return error instanceof TypeError ? "The server cannot be reached." : error.message;
}

function clear() {
  running?.abort();
  history = [];
  $("turns").replaceChildren();
  $("status").textContent = "";
  const keys = "Enter sends, Shift+Enter starts a new line, and Escape stops.";
  $("intro").textContent = `${MODES[$("mode").value].intro} ${keys}`;
  select(null);
}

// The probabilities

function percent(probability) {
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

function select(token) {
  document.querySelector(".selected")?.classList.remove("selected");
  $("runners-up").replaceChildren();
  $("chosen").textContent = HINT;
  if (!token) return;
  token.classList.add("selected");
  const { probability, best, token: drawn } = ranks.get(token);
  const spelled = JSON.stringify(token.textContent);
  $("chosen").textContent = `${spelled} had ${percent(probability)}. The likeliest were:`;
  for (const [spelling, logprob] of best) {
    const bar = element("div", "bar");
    bar.style.width = `${100 * Math.exp(logprob)}%`;
    const row = $("runners-up").insertRow();
    row.classList.toggle("drawn", spelling === drawn);
    for (const cell of [JSON.stringify(spelling), percent(Math.exp(logprob)), bar]) {
      row.insertCell().append(cell);
    }
  }
}

// Tab stops at one token of each reply, and the arrow keys move within it.
function setColouring() {
  const isOn = $("colour").checked;
  document.body.classList.toggle("coloured", isOn);
  follow(() => ($("inspector").hidden = !isOn));
  for (const token of $("turns").querySelectorAll("[tabindex]")) token.removeAttribute("tabindex");
  for (const reply of isOn ? $("turns").children : []) {
    reply.querySelector(".token")?.setAttribute("tabindex", 0);
  }
}

function moveAmongTokens(event) {
  if (!ranks.has(event.target)) return;
  const tokens = [...event.target.parentNode.querySelectorAll(".token")];
  const here = tokens.indexOf(event.target);
  const places = { ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: tokens.length - 1 };
  const next = tokens[places[event.key]];
  if (!next || next === event.target) return;
  event.preventDefault();
  next.tabIndex = 0;
  next.focus();
  event.target.removeAttribute("tabindex");
}

// Starting

async function connect() {
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    $("name").textContent = document.title = model.id;
    $("mode").replaceChildren(...model.modes.map((mode) => new Option(MODES[mode].label, mode)));
    $("unlock").hidden = true;
    $("composer").hidden = false;
    clear();
    $("prompt").focus();
  } catch (error) {
    if (error.code !== "invalid_api_key") {
      $("status").textContent = explained(error);
      return;
    }
    $("status").textContent = key ? "That key is wrong." : "This server needs its API key.";
    $("unlock").hidden = false;
    $("key").focus();
  }
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("settings", () => $("prompt").focus());
onSubmit("composer", () => (running ? running.abort() : send()));
onSubmit("unlock", () => {
  key = $("key").value.trim();
  connect();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("clear").addEventListener("click", clear);
$("mode").addEventListener("change", clear);
$("colour").addEventListener("change", setColouring);
$("turns").addEventListener("keydown", moveAmongTokens);
for (const name of ["pointerover", "click", "focusin"]) {
  $("turns").addEventListener(name, ({ target }) => {
    if ($("colour").checked && ranks.has(target)) select(target);
  });
}
setColouring();
connect();

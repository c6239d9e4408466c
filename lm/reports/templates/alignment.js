for (const section of document.querySelectorAll("section")) {
  const all = (selector) => [...section.querySelectorAll(selector)];
  const [rows, columns, canvases] = ["tbody tr", "thead th", "canvas"].map(all);
  const caption = section.querySelector("figcaption");
  const isHidden = (from, to) => "causal" in section.dataset && to > from;
  const bytes = atob(section.querySelector("script").textContent);
  const cells = rows.map((row) => columns.map(() => row.insertCell()));

  // Each head's matrix, row by row.
  function weight(head, from, to) {
    if (head !== "mean") return stored(bytes, (head * rows.length + from) * columns.length + to);
    return canvases.reduce((sum, _, n) => sum + weight(n, from, to), 0) / canvases.length;
  }
  const shade = (head, from, to) =>
    isHidden(from, to) ? [240, 240, 240] : colour(weight(head, from, to));
  const chosen = () => section.querySelector("input:checked");

  function show() {
    const head = chosen().value;
    cells.forEach((row, from) =>
      row.forEach((cell, to) => (cell.style.background = `rgb(${shade(head, from, to)})`)),
    );
    caption.textContent = `${chosen().ariaLabel}. Point at a cell, or tap it, for its weight.`;
  }

  function point({ target }) {
    const [from, to] = [rows.indexOf(target.parentElement), target.cellIndex - 1];
    if (from < 0 || to < 0) return;
    const how = isHidden(from, to)
      ? " cannot see the later "
      : ` gives ${percent(weight(chosen().value, from, to))} of its attention to `;
    const [first, second] = [rows[from], columns[to]].map((each) => isolated(each.textContent));
    caption.replaceChildren(`${chosen().ariaLabel}: `, first, how, second);
  }

  canvases.forEach((canvas, head) => {
    [canvas.width, canvas.height] = [columns.length, rows.length];
    const image = new ImageData(columns.length, rows.length);
    for (let at = 0; at < image.data.length / 4; at++) {
      const place = [Math.floor(at / columns.length), at % columns.length];
      image.data.set([...shade(head, ...place), 255], 4 * at);
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  });
  section.addEventListener("change", show);
  for (const event of ["pointermove", "click"]) section.addEventListener(event, point);
  show();
}

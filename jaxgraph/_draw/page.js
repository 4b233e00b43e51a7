"use strict";
// Graphviz laid out every group when the page was written. Opening one only makes room in its row.
const byId = (id) => document.getElementById(id);
const { boxes, open: openAtFirst, caption, sizes } = JSON.parse(byId("data").textContent);
const { slot, corner, arrow: arrowLength, cell, padding } = sizes;
const view = byId("view");
const opened = new Set(openAtFirst);
const BOUNDARY = -1;
let zoom = 1;
let zoomedByHand = false;
let chosen = null;

boxes.forEach((box, id) => box.children?.forEach((child) => (boxes[child].parent = id)));

const at = (x, y, svg, more = "") => `<g transform="translate(${x} ${y})"${more}>${svg}</g>`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// Where things go once children have outgrown their places. A row grows taller, and whatever
// shares it with a grown child moves aside. A child's ports stay where the edges come from.
function makeRoom(layout, children, edges) {
  const grown = layout.rects.flatMap(([x, , width, , row], i) => {
    const extra = children[i].size[0] - width, ports = children[i].ports.flat();
    if (extra < 1) return [];
    const toLeft = ports.length ? sum(ports) / ports.length - width / 2 : extra / 2;
    const left = Math.min(Math.max(toLeft, 0), extra);
    return [{ row, middle: x + width / 2, left, right: extra - left }];
  });
  const push = (row, x) =>
    sum(grown.filter((g) => g.row === row).map((g) => (x > g.middle ? g.right : -g.left)));
  const taller = layout.rows.map(([top, bottom], row) => {
    const heights = children.filter((_, i) => layout.rects[i][4] === row).map((c) => c.size[1]);
    return Math.max(0, Math.max(...heights) - (bottom - top));
  });
  const mapY = (y) => {
    const share = ([top, bottom]) => Math.min(Math.max((y - top) / (bottom - top), 0), 1);
    return y + sum(layout.rows.map((row, i) => taller[i] * share(row)));
  };
  const lefts = layout.rects.map(([x, , width, , row]) => x + push(row, x + width / 2));
  const extents = lefts.flatMap((x, i) => [x, x + children[i].size[0]]);
  layout.routes.forEach((route, i) => {
    const [, passes = [], , label] = route ?? [];
    for (const [row, x] of passes.filter((pass) => push(...pass))) {
      extents.push(x + push(row, x), x + push(row, x) + (label ? edges[i][4].length * cell : 0));
    }
  });
  const margin = Math.max(0, padding - Math.min(...extents));
  const width = Math.max(layout.size[0], Math.max(...extents) + padding);
  const rows = layout.rows.map((row) => row.map(mapY));
  return {
    size: [margin + width, mapY(layout.size[1])],
    ports: layout.ports.map((side) => side.map((x) => margin + x)),
    corners: layout.rects.map(([, , , , row], i) => [
      margin + lefts[i],
      (sum(rows[row]) - children[i].size[1]) / 2,
    ]),
    rows,
    mapX: (row, x) => margin + x + push(row, x),
    mapY,
  };
}

// The size, the ports and the SVG of a box, as it now is.
function compose(id) {
  const box = boxes[id];
  if (!opened.has(id)) return box;
  const children = box.children.map(compose);
  const fills = (rect, i) => [0, 1].every((axis) => children[i].size[axis] > rect[2 + axis] - 1);
  const layout = box.layouts.findLast((choice) => choice.rects.every(fills)) ?? box.layouts[0];
  const { size, ports, corners, rows, mapX, mapY } = makeRoom(layout, children, box.edges);

  // The upright piece [x, top, bottom] at one end of an edge.
  function drop(child, port, routed, leaves) {
    if (child === BOUNDARY) {
      return leaves ? [ports[0][port], 0, slot] : [ports[1][port], size[1] - slot, size[1]];
    }
    const [left, top] = corners[child], [width, height] = children[child].size;
    const rect = layout.rects[child], row = rows[rect[4]];
    const free = routed === undefined ? width / 2 : routed - rect[0];
    const x = left + (children[child].ports[+leaves][port] ?? Math.min(Math.max(free, corner), width - corner));
    return leaves ? [x, top + height, row[1]] : [x, row[0] - arrowLength, top];
  }

  const edges = box.edges.map(([tail, tailPort, head, headPort, text], i) => {
    const [start, passes = [], end, label] = layout.routes[i] ?? [];
    const drops = [
      drop(tail, tailPort, start, true),
      ...passes.map(([row, x]) => [mapX(row, x), ...rows[row]]),
      drop(head, headPort, end, false),
    ];
    let point = null;
    if (label) {
      // A label moves with the pieces of its edge above and below it.
      const y = mapY(label[1]), before = [start, ...passes.map(([, x]) => x), end];
      const around = [drops.findLastIndex((d) => d[1] <= y), drops.findIndex((d) => d[2] >= y)];
      point = [label[0] + sum(around.map((k) => drops.at(k)[0] - before.at(k))) / 2, y];
    }
    const target = box.children[head];
    const goesOn = head === BOUNDARY || (opened.has(target) && !boxes[target].slots);
    const near = chosen !== null && [box.children[tail], target].includes(chosen);
    const style = `edge${layout.routes[i] ? "" : " faint"}${near ? " near" : ""}`;
    const arrow = goesOn ? "" : ' marker-end="url(#jg-arrow)"';
    const [course, lift] = outline(drops, point);
    const place = point && `x="${point[0] + 6}" y="${point[1] + 3 - lift}"`;
    const words = point ? `<text class="label" ${place}>${text}</text>` : "";
    return `<path class="${style}" d="${course}"${arrow}><title>${text}</title></path>${words}`;
  });
  const placed = box.children.map((child, i) =>
    at(...corners[i], children[i].svg, opened.has(child) ? "" : handle(child)),
  );
  const contents = edges.join("") + placed.join("");
  return { size, ports, svg: id === 0 ? contents : framed(id, size, ports, contents) };
}

// The twin of `outline` in routes.py.
function outline(drops, label) {
  let lift = 0, path = `M${drops[0][0]} ${drops[0][1]}V${drops[0][2]}`;
  drops.slice(1).forEach(([x1, y1, bottom], i) => {
    const [x0, , y0] = drops[i];
    if (label && y0 < label[1] && label[1] < y1) {
      const [x, y] = label, before = x - x0, after = x1 - x;
      const lean = before * after > 0 ? (Math.abs(before) < Math.abs(after) ? before : after) / 2 : 0;
      lift = Math.abs(lean) < 10 ? 0 : 6 * Math.sign(lean);
      const reach = Math.min(y - y0, y1 - y) / (lift ? 4 : 2);
      path += `C${[x0, (y0 + y) / 2, x - lean, y - reach, x, y]}`;
      path += `C${[x + lean, y + reach, x1, (y + y1) / 2, x1, y1]}`;
    } else {
      path += `C${[x0, (y0 + y1) / 2, x1, (y0 + y1) / 2, x1, y1]}`;
    }
    path += `V${bottom}`;
  });
  return [path, lift];
}

function framed(id, [width, height], ports, contents) {
  const { frame, colour, heading, slots } = boxes[id];
  const size = `y="${slot / 2}" width="${width}" height="${height - slot}" rx="8"`;
  const marks = (slots ?? []).flatMap((side, bottom) =>
    side.map((svg, i) => at(ports[bottom][i], bottom * (height - slot), svg)),
  );
  const strip = `<rect y="${slot / 2}" width="${width}" height="26" fill="transparent"/>`;
  const corner = `<g${handle(id)}>${strip}${heading}</g>`;
  return `<g${colour}><rect class="${frame}" ${size}/>${contents}${corner}${marks.join("")}</g>`;
}

function handle(id) {
  const state = boxes[id].children ? ` aria-expanded="${opened.has(id)}"` : "";
  return ` data-box="${id}" tabindex="0" role="button"${state} class="${id === chosen ? "chosen" : ""}"`;
}

const elementOf = (id) => view.querySelector(`[data-box="${id}"]`);

function render() {
  const graph = compose(0);
  const width = Math.max(graph.size[0], caption.size[0]), height = graph.size[1] + caption.size[1];
  const body = at((width - graph.size[0]) / 2, caption.size[1], graph.svg);
  view.innerHTML = `<svg class="jg" viewBox="0 0 ${width} ${height}">${caption.svg}${body}</svg>`;
  setZoom(zoom);
  if (!zoomedByHand && view.clientWidth) setZoom(Math.max(0.7, zoomToFit(1)));
}

// Keeps the point under (x, y) of the view where it is.
function setZoom(factor, x = view.clientWidth / 2, y = 0) {
  const svg = view.firstElementChild, { width, height } = svg.viewBox.baseVal;
  const left = (view.scrollLeft + x) * (factor / zoom) - x, top = (view.scrollTop + y) * (factor / zoom) - y;
  zoom = factor;
  svg.setAttribute("width", width * zoom);
  svg.setAttribute("height", height * zoom);
  view.scrollTo(left, top);
}

function zoomByHand(...how) {
  zoomedByHand = true;
  setZoom(...how);
}

function zoomToFit(axes) {
  const { width, height } = view.firstElementChild.viewBox.baseVal;
  return Math.min(1, ...[view.clientWidth / width, view.clientHeight / height].slice(0, axes));
}

function detailsOf(id) {
  const escaped = boxes[id].svg.match(/<title>([^<]*)/)[1];
  return escaped.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}

function choose(id) {
  chosen = id;
  byId("details").textContent = detailsOf(id);
  byId("details").className = "chosen";
  render();
}

function press(target) {
  const element = target.closest("[data-box]");
  if (!element) return;
  const id = Number(element.dataset.box), before = element.getBoundingClientRect();
  if (boxes[id].children && !opened.delete(id)) opened.add(id);
  choose(id);
  const after = elementOf(id).getBoundingClientRect();
  view.scrollBy((after.left + after.right - before.left - before.right) / 2, after.top - before.top);
  elementOf(id).focus({ preventScroll: true });
}

// The groups that show, in tiers from the outside in.
function tiers() {
  const found = [];
  for (let tier = [0]; tier.length; found.push(tier)) {
    const inside = tier.filter((id) => opened.has(id)).flatMap((id) => boxes[id].children);
    tier = inside.filter((id) => boxes[id].children);
  }
  return found;
}

byId("more").onclick = () => {
  const tier = tiers().find((ids) => ids.some((id) => !opened.has(id)));
  tier?.forEach((id) => opened.add(id));
  render();
  view.scrollLeft = (view.scrollWidth - view.clientWidth) / 2;
};
byId("less").onclick = () => {
  tiers().findLast((ids) => ids.some((id) => opened.has(id)))?.forEach((id) => opened.delete(id));
  render();
};
byId("in").onclick = () => zoomByHand(zoom * 1.25);
byId("out").onclick = () => zoomByHand(zoom / 1.25);
byId("fit").onclick = () => zoomByHand(Math.abs(zoom - zoomToFit(2)) < 1e-3 ? 1 : zoomToFit(2));

byId("find").onkeydown = (event) => {
  const wanted = event.target.value.toLowerCase();
  if (event.key !== "Enter" || !wanted) return;
  const says = (id) => detailsOf(id).replace(/^holds: .*/m, "").toLowerCase().includes(wanted);
  const within = (id) => (boxes[id].children ?? []).flatMap((child) => [child, ...within(child)]);
  const matches = within(0).filter(says);
  const next = matches[(matches.indexOf(chosen) + 1) % matches.length];
  byId("found").textContent = `${matches.indexOf(next) + 1} of ${matches.length}`;
  if (next === undefined) return;
  for (let id = boxes[next].parent; id; id = boxes[id].parent) opened.add(id);
  choose(next);
  const box = elementOf(next).getBoundingClientRect(), frame = view.getBoundingClientRect();
  view.scrollBy(
    (box.left + box.right - frame.left - frame.right) / 2,
    (box.top + box.bottom - frame.top - frame.bottom) / 2,
  );
};

let dragged = 0;
view.onpointerdown = () => (dragged = 0);
view.onpointermove = (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  view.scrollBy(-event.movementX, -event.movementY);
};
view.onclick = (event) => dragged < 5 && press(event.target);
view.onkeydown = (event) => event.key === "Enter" && press(event.target);
view.onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const { left, top } = view.getBoundingClientRect();
  zoomByHand(zoom * Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
};

// In a notebook, light text around the frame means a dark theme. Elsewhere, ask the system.
function followTheme() {
  const frame = window.frameElement;
  const around = frame?.ownerDocument.defaultView.getComputedStyle(frame).color.match(/[\d.]+/g);
  const dark = around ? Number(around[1]) > 128 : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.classList.toggle("dark", dark);
}
followTheme();
setInterval(followTheme, 1000);

render();
view.scrollLeft = (view.scrollWidth - view.clientWidth) / 2;

"use strict";
// What the pages of attention maps share.

// Weights are stored as little-endian 65535ths.
function stored(bytes, index) {
  return (bytes.charCodeAt(2 * index) + 256 * bytes.charCodeAt(2 * index + 1)) / 65535;
}

// From white to a dark blue.
function colour(share) {
  const depth = Math.sqrt(share);
  return [255 - 247 * depth, 255 - 191 * depth, 255 - 115 * depth];
}

function isolated(text) {
  return Object.assign(document.createElement("bdi"), { textContent: text });
}

function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}


// Helpers for building and reading the page.

// Returns a new element. A child that is a string becomes text, and is never parsed as HTML.
function element(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

function button(label, onclick) {
  return element("button", { type: "button", onclick }, label);
}

// Returns a short line in the colour and style of an arm's curves.
function lineSample(arm) {
  const sample = element("span", { className: "key" });
  sample.style.borderTopColor = arm.colour;
  sample.style.borderTopStyle = arm.dashes;
  return sample;
}

// Returns a promise of the text that the page holds under `name`, in gzip and base64.
function unpack(name) {
  const binary = atob(document.getElementById(`packed-${name}`).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

function clamp(value, low, high) {
  return Math.max(low, Math.min(value, high));
}

// All that is chosen stands in the address, and the page is drawn from that alone.
// So Back, a reload and a link that was sent to someone all show the same.
const chosen = name => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";

function choose(changes, newEntry = true) {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) value ? state.set(name, value) : state.delete(name);
  history[newEntry ? "pushState" : "replaceState"](null, "", `#${state}`);
  dispatchEvent(new Event("hashchange"));
}

// The text of an element that holds it in gzip and base64.
function unpack(name) {
  const binary = atob(document.getElementById(`packed-${name}`).textContent);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

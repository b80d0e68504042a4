// Keeps every choice of the reader in the page's address. The page is drawn from the address
// alone, so the Back button, a reload and a link that was sent to someone all show the same view.

// Returns the value of a choice, or "" if the reader has not made it.
function chosen(name) {
  return new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
}

// Returns the items of a choice that is a list.
function chosenList(name) {
  return chosen(name).split(",").filter(Boolean);
}

// Stores some choices and redraws the page. An empty value removes a choice.
// With `replace`, the change gets no entry of its own in the browser's history.
function choose(changes, { replace = false } = {}) {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) {
    if (value) state.set(name, value);
    else state.delete(name);
  }
  if (replace) history.replaceState(null, "", `#${state}`);
  else history.pushState(null, "", `#${state}`);
  dispatchEvent(new Event("hashchange"));
}

// Adds an item to a choice that is a list, or removes the item if the list has it.
function toggleChoice(name, item) {
  const items = new Set(chosenList(name));
  if (!items.delete(item)) items.add(item);
  choose({ [name]: [...items].join(",") }, { replace: true });
}

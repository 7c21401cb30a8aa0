// The page's place is all in its fragment, as in #/records?task=x, so that it can be shared.

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  return { parts: path.split("/").map(decode), query: new URLSearchParams(query) };
}

// Each of `changes` replaces a parameter of `query`: a list gives it many times, and null none.
export function link(parts, query = {}, changes = {}) {
  const next = new URLSearchParams(query);
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values ?? []].flat()) next.append(name, value);
  }
  return `#/${parts.map(encodeURIComponent).join("/")}${next.size ? `?${next}` : ""}`;
}

// Also draws the view anew if it is the one shown.
export function go(address) {
  if (address === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = address;
}

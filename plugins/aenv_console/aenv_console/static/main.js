// Signs in, and shows the view that the address names.

import { read, useKey } from "./api.js";
import { failures } from "./views/failures.js";
import { nodes } from "./views/nodes.js";
import { records } from "./views/records.js";
import { sandbox } from "./views/sandbox.js";
import { sandboxes } from "./views/sandboxes.js";
import { template } from "./views/template.js";
import { templates } from "./views/templates.js";
import { terminal } from "./views/terminal.js";
import { Visit } from "./visit.js";

const $ = (selector) => document.querySelector(selector);
let visit = null;

// Gives the section, and the view: a function from a visit to its elements.
function route([section, name, detail]) {
  if (section === "records") return ["failures", records];
  if (section === "nodes") return [section, nodes];
  if (section === "templates") return [section, name ? template : templates];
  if (section !== "sandboxes") return ["failures", failures];
  if (!name) return [section, sandboxes];
  return [section, detail === "terminal" ? terminal : sandbox];
}

function report(error) {
  if (error?.status === 401) signOut();
  const text = error?.message ?? "";
  $("#problem").textContent = text.charAt(0).toUpperCase() + text.slice(1);
}

async function show() {
  visit?.end();
  const current = (visit = new Visit(report));
  const [section, view] = route(current.parts);
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#/${section}` ? "page" : null;
  }
  $("main").ariaBusy = "true";
  let content = [];
  let problem = null;
  try {
    content = await view(current);
  } catch (error) {
    problem = error;
  }
  if (current.signal.aborted) return;
  const focused = document.activeElement;
  $("main").replaceChildren(...content.filter(Boolean));
  $("main").ariaBusy = null;
  document.title = `${$("main h1")?.textContent ?? "Console"} · aenv`;
  if (!focused.closest("nav")) {
    ($(`main [id="${CSS.escape(focused.id)}"]`) ?? $("main")).focus({ preventScroll: true });
  }
  scrollTo(0, 0);
  report(problem);
}

function setSignedIn(isSignedIn) {
  $("nav").hidden = $("#session").hidden = !isSignedIn;
  $("#sign-in").hidden = isSignedIn;
}

function signOut() {
  visit?.end();
  visit = null;
  useKey("");
  $("main").replaceChildren();
  $("#problem").textContent = "";
  document.title = "aenv";
  setSignedIn(false);
  $("#key").focus();
}

async function signIn(event) {
  event.preventDefault();
  const key = $("#key").value.trim();
  $("#key").value = "";
  try {
    if (/[^ -~]/.test(key)) throw new Error("an API key has only ASCII characters");
    useKey(key);
    const { name, sees_nodes } = await read(["key"]);
    $("#owner").textContent = name;
    $('nav [href="#/nodes"]').hidden = !sees_nodes;
  } catch (error) {
    return report(error);
  }
  setSignedIn(true);
  await show();
}

$("#sign-in").addEventListener("submit", signIn);
$("#sign-out").addEventListener("click", signOut);
addEventListener("hashchange", () => visit && show());
addEventListener("pagehide", signOut); // or Back could bring the key back

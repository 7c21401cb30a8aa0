// xterm.js comes from the package trame-xterm, whose bundle wraps it as a Vue component. The
// component needs only these four functions of Vue, so no Vue is loaded.

export async function openEmulator(element, options, handlers) {
  let mount, component;
  globalThis.Vue = {
    ref: (value) => ({ value }),
    onMounted: (callback) => (mount = callback),
    onBeforeUnmount() {},
    watch() {},
  };
  await import("./xterm.js");
  globalThis.trame_xterm.install({ component: (name, definition) => (component = definition) });
  const emulator = component.setup(
    { options, listen: Object.keys(handlers) },
    { emit: (event, value) => handlers[event]?.(value), expose() {} },
  );
  emulator.elem.value = element;
  mount();
  return emulator;
}

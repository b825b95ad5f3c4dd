// The terminal is a separate bundle, since it is larger than the rest of the page.

import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

// The page's policy takes a style sheet only with its nonce, and xterm.js has no option for that.
const nonce = document.querySelector<HTMLElement>("link[nonce]")?.nonce ?? "";
const createElement = document.createElement.bind(document);
document.createElement = (tag: string): HTMLElement =>
  Object.assign(createElement(tag), tag === "style" ? { nonce } : {});

/** Returns a function that closes the terminal. */
export function attach(element: HTMLElement, socket: WebSocket, onEnd: (cause: string) => void): () => void {
  const style = getComputedStyle(element);
  const theme = { background: style.backgroundColor, foreground: style.color, cursor: style.color };
  const terminal = new Terminal({ fontFamily: style.fontFamily, fontSize: 13, theme, linkHandler: { activate() {} } });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(element);
  // Shift+Tab lets a keyboard user leave the terminal.
  terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));

  const send = (data: string | Uint8Array) => socket.readyState === WebSocket.OPEN && socket.send(data);
  const sendSize = () => send(JSON.stringify({ columns: terminal.cols, rows: terminal.rows }));
  terminal.onData((keys) => send(new TextEncoder().encode(keys)));
  terminal.onResize(sendSize);
  let cause = "";
  socket.binaryType = "arraybuffer";
  socket.onopen = sendSize;
  socket.onclose = () => onEnd(cause);
  socket.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) => {
    if (typeof data === "string") cause = data;
    else terminal.write(new Uint8Array(data));
  };
  const sizes = new ResizeObserver(() => fit.fit());
  sizes.observe(element);
  terminal.focus();
  return () => {
    sizes.disconnect();
    socket.close();
    terminal.dispose();
  };
}

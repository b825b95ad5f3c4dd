import type { ComponentChildren, JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { explain, linesOf, type Stream } from "../api";
import { pause, useTask } from "../hooks";
import { Message, Search } from "./parts";

const KEPT_LINES = 2000;
const DRAW_INTERVAL_MS = 200;
const TYPING_PAUSE_MS = 400;

interface Props {
  /** Names the log, which is opened anew when this changes. */
  source: string;
  open: (search: string, signal: AbortSignal) => Stream;
  children?: ComponentChildren;
}

export function Log({ source, open, children }: Props): JSX.Element {
  const [search, setSearch] = useState("");
  const [note, setNote] = useState("");
  const view = useRef<HTMLPreElement>(null);
  const undrawn = useRef<string[] | null>(null);

  useTask(`${source}/${search}`, async (signal) => {
    let lines: string[] = [];
    let count = 0;
    undrawn.current = lines;
    setNote(search ? "Searching the whole log…" : "No line yet.");
    if (view.current) view.current.textContent = "";
    if (search) await pause(TYPING_PAUSE_MS);
    try {
      for await (const batch of linesOf(open(search, signal))) {
        lines = lines.concat(batch).slice(-KEPT_LINES);
        count += batch.length;
        undrawn.current = lines;
        setNote(count > KEPT_LINES ? `Following. The last ${KEPT_LINES} lines are kept.` : "Following.");
      }
      setNote(search && !count ? "No line has that text." : "The log has ended.");
    } catch (error) {
      if (!signal.aborted) setNote(`The log has broken off: ${explain(error)}`);
    }
  });

  useEffect(() => {
    const timer = setInterval(() => {
      const element = view.current;
      if (!element || !undrawn.current) return;
      // The log does not scroll while the reader has scrolled back or is selecting text.
      const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
      const selection = getSelection();
      if (!isAtEnd || (selection?.type === "Range" && element.contains(selection.anchorNode))) return;
      element.textContent = undrawn.current.join("\n");
      element.scrollTop = element.scrollHeight;
      undrawn.current = null;
    }, DRAW_INTERVAL_MS);
    return () => clearInterval(timer);
  }, []);

  return (
    <>
      <div class="toolbar">
        <Search label="Search the log" value={search} onInput={setSearch} />
        {children}
        <span class="muted" role="status">
          <Message text={note} />
        </span>
      </div>
      <pre ref={view} class="log" />
    </>
  );
}

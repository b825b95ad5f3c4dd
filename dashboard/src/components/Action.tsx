import { type ComponentChildren, createContext, type JSX } from "preact";
import { useContext, useState } from "preact/hooks";
import { explain } from "../api";
import { Dialog } from "./Dialog";

export interface Notice {
  text: string;
  isError: boolean;
}

/** Receives the outcome of each action. */
export const Report = createContext<(notice: Notice) => void>(() => {});

export interface Question {
  title: string;
  details: ComponentChildren;
}

type Run = () => Promise<{ data?: { messages: string[] } }>;

interface Props {
  label: string;
  /** The action's target, for screen readers. */
  subject?: string;
  kind?: "primary" | "danger";
  submits?: boolean;
  /** The confirmation to ask for, if the action destroys data. */
  question?: Question | undefined;
  run: Run;
}

export function Action({ label, subject, kind, submits, question, run }: Props): JSX.Element {
  const report = useContext(Report);
  const [isBusy, setBusy] = useState(false);
  // The props are captured at the click, so that the user confirms exactly what they have read.
  const [asked, setAsked] = useState<(Question & { run: Run }) | null>(null);
  const start = async (work: Run) => {
    setAsked(null);
    setBusy(true);
    try {
      report({ text: (await work()).data?.messages.join("\n") ?? "", isError: false });
    } catch (error) {
      report({ text: `${label} has failed: ${explain(error)}`, isError: true });
    }
    setBusy(false);
  };
  const click = (event: MouseEvent & { currentTarget: HTMLButtonElement }) => {
    event.preventDefault();
    if (isBusy || (submits && !event.currentTarget.form?.reportValidity())) return;
    if (question) setAsked({ ...question, run });
    else void start(run);
  };
  return (
    <>
      <button
        type={submits ? "submit" : "button"}
        class={kind}
        aria-label={subject && `${label} ${subject}`}
        aria-busy={isBusy}
        onClick={click}
      >
        {label}
      </button>
      {asked && (
        <Dialog title={asked.title} onClose={() => setAsked(null)}>
          <div class="details">{asked.details}</div>
          <footer>
            <button type="button" onClick={() => setAsked(null)}>
              Cancel
            </button>
            <button type="button" class="primary danger" onClick={() => start(asked.run)}>
              {label}
            </button>
          </footer>
        </Dialog>
      )}
    </>
  );
}

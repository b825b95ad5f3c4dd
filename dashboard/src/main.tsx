import "@xterm/xterm/css/xterm.css";
import "uplot/dist/uPlot.min.css";
import "./style.css";

import { type JSX, render } from "preact";
import { useCallback, useEffect, useState } from "preact/hooks";
import { keepToken } from "./api";
import { type Notice, Report } from "./components/Action";
import { Empty, Message } from "./components/parts";
import { StateBadge } from "./components/power";
import { useWorld, type World } from "./events";
import { useBrowserState } from "./hooks";
import { Clusters } from "./screens/Clusters";
import { Containers } from "./screens/Containers";
import { Overview } from "./screens/Overview";
import { Sandboxes } from "./screens/Sandboxes";
import { Snapshots } from "./screens/Snapshots";
import { Storage } from "./screens/Storage";

const SCREENS = Object.entries({ Overview, Containers, Clusters, Storage, Snapshots, Sandboxes });
const NOTICE_MS = 8000;

/** A new object each time, since a link may differ only in its token. */
function route(): { profile: string; screen: string } {
  keepToken();
  const [, profile = "", screen = ""] = location.hash.split("/");
  return { profile, screen };
}

function Unconnected({ connection }: { connection: World["connection"] }): JSX.Element {
  if (connection !== "lost" && connection !== "refused") return <p class="muted">Connecting…</p>;
  return (
    <div role="alert">
      <Empty title={connection === "lost" ? "The connection is lost" : "This page needs its link"}>
        <p>
          Run <code>slipway dashboard</code>, and open the link that it prints. Your machines go on meanwhile.
        </p>
      </Empty>
    </div>
  );
}

function Toast({ notice, onClose }: { notice: Notice; onClose: () => void }): JSX.Element {
  useEffect(() => {
    const timer = notice.isError ? undefined : setTimeout(onClose, NOTICE_MS);
    return () => clearTimeout(timer);
  }, [notice, onClose]);
  return (
    <div class={notice.isError ? "toast bad" : "toast"}>
      <Message text={notice.text} />
      <button type="button" onClick={onClose}>
        Dismiss
      </button>
    </div>
  );
}

function App(): JSX.Element {
  const { profile, screen } = useBrowserState(window, "hashchange", route);
  const world = useWorld();
  const [notice, setNotice] = useState<Notice | null>(null);
  const [actions, setActions] = useState(0);
  const dismiss = useCallback(() => setNotice(null), []);
  const report = useCallback((outcome: Notice) => {
    setActions((count) => count + 1);
    if (outcome.text) setNotice(outcome);
  }, []);

  const all = [...world.machines.values()].sort((one, other) => one.status.profile.localeCompare(other.status.profile));
  const chosen = world.machines.get(profile) ?? (profile ? undefined : all[0]);
  const machines = all.filter((candidate) => candidate === chosen || candidate.status.state !== "absent");
  const name = chosen?.status.profile ?? profile;
  const [title, Screen] = SCREENS.find(([label]) => label.toLowerCase() === screen) ?? ["Overview", Overview];
  const choose = (event: { currentTarget: HTMLSelectElement }) => {
    location.hash = `#/${event.currentTarget.value}/${screen}`;
  };
  useEffect(() => {
    document.title = `${title} · Slipway`;
  }, [title]);

  return (
    <Report.Provider value={report}>
      <header class="bar">
        <h1>
          <img src="/icon.svg" alt="" /> Slipway
        </h1>
        <nav aria-label="Screens">
          {SCREENS.map(([label]) => (
            <a key={label} href={`#/${name}/${label.toLowerCase()}`} aria-current={label === title && "page"}>
              {label}
            </a>
          ))}
        </nav>
        {world.connection === "open" && (
          <div class="buttons">
            <select aria-label="Machine" value={name} onChange={choose}>
              {machines.map(({ status }) => (
                <option key={status.profile}>{status.profile}</option>
              ))}
            </select>
            {chosen && <StateBadge state={chosen.status.state} />}
          </div>
        )}
      </header>
      <main>
        {world.connection === "open" && chosen ? (
          <Screen
            key={name}
            machine={{ ...chosen, version: chosen.version + actions }}
            machines={machines}
            sandboxes={world.sandboxes}
          />
        ) : (
          <Unconnected connection={world.connection} />
        )}
      </main>
      <div aria-live="polite">{notice && <Toast notice={notice} onClose={dismiss} />}</div>
    </Report.Provider>
  );
}

render(<App />, document.body);

import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import { api, type Schemas } from "../api";
import { Action } from "../components/Action";
import { Dialog } from "../components/Dialog";
import { Log } from "../components/Log";
import { Answer, Badge, Empty, Group, Link, Search, Table } from "../components/parts";
import { WhileRunning } from "../components/power";
import { Shell } from "../components/Shell";
import type { Machine } from "../events";
import { counted, grouped, size } from "../format";
import { useQuery } from "../hooks";
import type { ScreenProps } from "./props";

type Container = Schemas["ContainerSummary"];
const VIEWS = ["Logs", "Terminal", "Labels"] as const;
type Opened = { container: Container; view: (typeof VIEWS)[number] };
const COLUMNS = ["Name", "State", "CPU", "Memory", "Addresses", "Actions"];

function groupOf({ project, cluster }: Container): string {
  if (cluster !== null) return `Nodes of the cluster ${cluster}`;
  return project === null ? "" : `Project ${project}`;
}

function State({ container: { state, status, health } }: { container: Container }): JSX.Element {
  const tone = health === "unhealthy" ? "bad" : health === "starting" ? "busy" : "good";
  return (
    <>
      <Badge tone={state === "running" ? tone : "idle"}>{health ?? state}</Badge>
      <small>{status}</small>
    </>
  );
}

function Row(props: { profile: string; container: Container; open: (opened: Opened) => void }): JSX.Element {
  const { profile, container, open } = props;
  const { name, urls } = container;
  const options = { params: { path: { profile, container: container.id } } };
  const verb = ["running", "restarting", "paused"].includes(container.state) ? "stop" : "start";
  const lost = container.cluster === null ? "Its files and its log are lost. Its volumes stay." : "Its cluster breaks.";
  return (
    <tr>
      <th scope="row">
        {name}
        <small>{container.image}</small>
      </th>
      <td>
        <State container={container} />
      </td>
      <td class="cpu">{container.cpu_percent !== null && `${container.cpu_percent}%`}</td>
      <td class="memory">{size(container.memory_bytes)}</td>
      <td class="addresses">
        {urls.slice(-1).map((url) => (
          <Link key={url} url={url}>
            {new URL(url).hostname}
          </Link>
        ))}
        {container.ports.map(({ port, protocol, url, error }) => (
          <Link key={`${port}/${protocol}`} url={url}>
            {port}/{protocol}
            {error && ` is not forwarded: ${error}`}
          </Link>
        ))}
      </td>
      <td class="buttons">
        {(["Logs", "Terminal"] as const).map((view) => (
          <button key={view} type="button" aria-label={`${view} of ${name}`} onClick={() => open({ container, view })}>
            {view}
          </button>
        ))}
        <Action
          label={verb === "stop" ? "Stop" : "Start"}
          subject={name}
          run={() => api.POST(`/v1/machines/{profile}/containers/{container}/${verb}`, options)}
        />
        <Action
          label="Remove"
          subject={name}
          kind="danger"
          question={{ title: `Remove ${name}?`, details: lost }}
          run={() => api.DELETE("/v1/machines/{profile}/containers/{container}", options)}
        />
      </td>
    </tr>
  );
}

function Inside(props: Opened & { profile: string; open: (opened: Opened | null) => void }): JSX.Element {
  const { profile, container, view, open } = props;
  const log = (search: string, signal: AbortSignal) =>
    api.GET("/v1/machines/{profile}/containers/{container}/log", {
      params: { path: { profile, container: container.id }, query: { search } },
      parseAs: "stream",
      signal,
    });
  const labels = Object.entries(container.labels).map(([key, value]) => `${key}=${value}`);
  return (
    <Dialog wide title={container.name} onClose={() => open(null)}>
      <div class="buttons tabs">
        {VIEWS.map((tab) => (
          <button key={tab} type="button" aria-pressed={tab === view} onClick={() => open({ container, view: tab })}>
            {tab}
          </button>
        ))}
      </div>
      {view === "Logs" && <Log source={container.id} open={log} />}
      {view === "Terminal" && <Shell profile={profile} target={container.id} />}
      {view === "Labels" && <pre class="log">{labels.join("\n") || "It has no label."}</pre>}
    </Dialog>
  );
}

function List(props: { profile: string; all: Container[]; open: (opened: Opened) => void }): JSX.Element {
  const { profile, all, open } = props;
  const [filter, setFilter] = useState("");
  // Every event renders the page, so the rows, which may be hundreds, are memoized.
  const running = all.filter((container) => container.state === "running");
  const groups = useMemo(() => {
    const fits = (container: Container) =>
      `${container.name} ${container.image} ${groupOf(container)}`.toLowerCase().includes(filter.toLowerCase());
    return grouped(all.filter(fits), groupOf).map(([title, containers]) => (
      <Group key={title} title={title} span={COLUMNS.length}>
        {containers.map((container) => (
          <Row key={container.id} profile={profile} container={container} open={open} />
        ))}
      </Group>
    ));
  }, [profile, all, filter, open]);
  if (all.length === 0) {
    return (
      <Empty title="There is no container yet">
        <p>
          Start one with <code>docker run</code> or <code>docker compose up</code>, and it shows here.
        </p>
      </Empty>
    );
  }
  return (
    <>
      <div class="toolbar">
        <Search label="Filter the containers" value={filter} onInput={setFilter} />
        <span class="muted">
          {running.length} of {counted(all.length, "container")} running
        </span>
      </div>
      {groups.length > 0 ? <Table columns={COLUMNS}>{groups}</Table> : <p class="muted">No container has that text.</p>}
    </>
  );
}

function OfRunning({ machine: { status, version } }: { machine: Machine }): JSX.Element {
  const { profile } = status;
  const [opened, open] = useState<Opened | null>(null);
  const query = useQuery(profile, version, (signal) =>
    api.GET("/v1/machines/{profile}/containers", { params: { path: { profile } }, signal }),
  );
  return (
    <>
      <Answer query={query}>{(all) => <List profile={profile} all={all} open={open} />}</Answer>
      {opened && <Inside {...opened} profile={profile} open={open} />}
    </>
  );
}

export function Containers({ machine }: ScreenProps): JSX.Element {
  return (
    <>
      <h2>Containers</h2>
      <WhileRunning machine={machine} what="containers">
        <OfRunning machine={machine} />
      </WhileRunning>
    </>
  );
}

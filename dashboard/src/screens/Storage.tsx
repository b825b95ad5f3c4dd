import type { JSX } from "preact";
import { api, type Schemas } from "../api";
import { Action } from "../components/Action";
import { Answer, Message } from "../components/parts";
import { WhileRunning } from "../components/power";
import { counted, size } from "../format";
import { useQuery } from "../hooks";
import type { ScreenProps } from "./props";

// Measuring is expensive, because the engine walks every volume.
const PAUSE_MS = 30_000;
/** Each group's title, and what a prune does. */
const KINDS: Record<Schemas["StorageKind"], [string, string]> = {
  images: ["Images", "No container or cluster uses these. One that you have built and not pushed must be built again."],
  containers: ["Containers", "These are not running. Their files and logs are lost, and their volumes stay."],
  volumes: ["Volumes", "No container has these. All the data in them is lost."],
  "build-cache": ["Build cache", "The next builds take longer."],
  snapshots: ["Snapshots", ""],
  "prepared-sandboxes": ["Prepared sandboxes", "The next runs prepare their sandboxes and fill their caches again."],
  cache: ["Slipway's cache", "No machine needs these. They are fetched or built again if one does."],
};

function Items({ items }: { items: Schemas["StoredItem"][] }): JSX.Element {
  return (
    <ul class="items">
      {items.map(({ id, name, bytes, is_unused }) => (
        <li key={id} class={is_unused ? "unused" : ""}>
          <span>{name}</span> <span>{size(bytes)}</span>
        </li>
      ))}
    </ul>
  );
}

/** Without `all`, a prune leaves the named volumes. */
function Prune(props: { profile: string; group: Schemas["StorageGroup"]; all: boolean }): JSX.Element | null {
  const { profile, group, all } = props;
  const { kind, unused_bytes, items, fingerprint } = group;
  const [title, consequence] = KINDS[kind];
  const unused = items.filter((item) => item.is_unused);
  const doomed = unused.filter((item) => all || !item.needs_all);
  const spared = unused.filter((item) => !all && item.needs_all);
  if (doomed.length === 0) return null;
  const bytes = spared.reduce((rest, item) => rest - item.bytes, unused_bytes);
  const params = { path: { profile, kind }, query: { fingerprint, all } };
  const details = (
    <>
      <p>{consequence}</p>
      <Items items={doomed} />
    </>
  );
  return (
    <Action
      label={all ? "Prune all" : "Prune"}
      subject={title}
      kind="danger"
      question={{ title: `Remove ${counted(doomed.length, "item")}, and free about ${size(bytes)}?`, details }}
      run={() => api.POST("/v1/machines/{profile}/storage/{kind}/prune", { params })}
    />
  );
}

function Kind(props: { profile: string; group: Schemas["StorageGroup"]; most: number }): JSX.Element {
  const { profile, group } = props;
  const { kind, bytes, unused_bytes, items, note } = group;
  const [title] = KINDS[kind];
  const unused = items.filter((item) => item.is_unused);
  return (
    <article class="card storage" aria-label={title}>
      <header>
        <h3>{title}</h3>
        <b>{size(bytes)}</b>
        <meter value={bytes} max={props.most} aria-label={`The size of ${title}`} />
        <div class="buttons">
          <Prune profile={profile} group={group} all={false} />
          {unused.some((item) => item.needs_all) && <Prune profile={profile} group={group} all={true} />}
        </div>
      </header>
      {note && (
        <p class="warning">
          <Message text={note} />
        </p>
      )}
      {items.length > 0 && (
        <details>
          <summary>
            {counted(items.length, "item")}
            {unused.length > 0 && `, ${unused.length} unused with ${size(unused_bytes)}`}
          </summary>
          <Items items={items} />
        </details>
      )}
    </article>
  );
}

export function Storage({ machine }: ScreenProps): JSX.Element {
  const { profile, state } = machine.status;
  const ask = (signal: AbortSignal) =>
    api.GET("/v1/machines/{profile}/storage", { params: { path: { profile } }, signal });
  return (
    <>
      <h2>Storage</h2>
      <Answer query={useQuery(`${profile}/${state}`, machine.version, ask, PAUSE_MS)}>
        {({ groups, engine_error, disk_stored_bytes, host_free_bytes }) => (
          <>
            <p class="muted">
              {disk_stored_bytes !== null && `The machine's disk takes ${size(disk_stored_bytes)} of the host's. `}
              {host_free_bytes !== null && `The host has ${size(host_free_bytes)} free.`}
            </p>
            <WhileRunning machine={machine} what="images, containers and volumes">
              {engine_error && (
                <p class="warning">
                  <Message text={engine_error} />
                </p>
              )}
            </WhileRunning>
            {groups.map((group) => (
              <Kind
                key={group.kind}
                profile={profile}
                group={group}
                most={Math.max(...groups.map((other) => other.bytes), 1)}
              />
            ))}
          </>
        )}
      </Answer>
    </>
  );
}

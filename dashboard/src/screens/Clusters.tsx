import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { api, type Schemas } from "../api";
import { Dialog } from "../components/Dialog";
import { Log } from "../components/Log";
import { Answer, Badge, Empty, Group, Link, Table } from "../components/parts";
import { WhileRunning } from "../components/power";
import type { Machine } from "../events";
import { counted, grouped } from "../format";
import { useQuery } from "../hooks";
import type { ScreenProps } from "./props";

type Pod = Schemas["PodSummary"];
type Place = { profile: string; name: string };

const LIST_PAUSE_MS = 15_000;
const POD_COLUMNS = ["Pod", "State", "Restarts", "Actions"];

function State({ trouble, well }: { trouble: string | null; well: string }): JSX.Element {
  return (
    <>
      <Badge tone={trouble === null ? "good" : "bad"}>{trouble === null ? well : "not ready"}</Badge> {trouble}
    </>
  );
}

function PodLog({ place, pod, onClose }: { place: Place; pod: Pod; onClose: () => void }): JSX.Element {
  const [container, choose] = useState(pod.containers[0] ?? "");
  const log = (search: string, signal: AbortSignal) =>
    api.GET("/v1/machines/{profile}/clusters/{name}/pods/{namespace}/{pod}/{container}/log", {
      params: { path: { ...place, namespace: pod.namespace, pod: pod.name, container }, query: { search } },
      parseAs: "stream",
      signal,
    });
  return (
    <Dialog wide title={`${pod.namespace}/${pod.name}`} onClose={onClose}>
      <Log source={container} open={log}>
        <select aria-label="Container" value={container} onChange={(event) => choose(event.currentTarget.value)}>
          {pod.containers.map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      </Log>
    </Dialog>
  );
}

function Pods({ pods, open }: { pods: Pod[]; open: (pod: Pod) => void }): JSX.Element {
  return (
    <Table columns={POD_COLUMNS}>
      {grouped(pods, (pod) => pod.namespace).map(([namespace, members]) => (
        <Group key={namespace} title={`Namespace ${namespace}`} span={POD_COLUMNS.length}>
          {members.map((pod) => (
            <tr key={pod.name}>
              <th scope="row">{pod.name}</th>
              <td>
                <State trouble={pod.trouble} well={pod.phase.toLowerCase()} />
              </td>
              <td class="restarts">{pod.restarts || ""}</td>
              <td class="buttons">
                <button type="button" aria-label={`Logs of ${pod.name}`} onClick={() => open(pod)}>
                  Logs
                </button>
              </td>
            </tr>
          ))}
        </Group>
      ))}
    </Table>
  );
}

function Addresses({ details }: { details: Schemas["ClusterDetails"] }): JSX.Element {
  return (
    <Table columns={["Service or ingress", "Type", "Addresses"]}>
      <tbody>
        {details.ingress_hosts.map(({ host, url }) => (
          <tr key={host}>
            <th scope="row">{host}</th>
            <td>Ingress</td>
            <td class="addresses">{url && <Link url={url}>{url}</Link>}</td>
          </tr>
        ))}
        {details.services.map(({ namespace, name, kind, addresses, url }) => (
          <tr key={`${namespace}/${name}`}>
            <th scope="row">
              {namespace}/{name}
            </th>
            <td>{kind}</td>
            <td class="addresses">
              {url && <Link url={url}>{new URL(url).hostname}</Link>}
              <span>{addresses.join(", ")}</span>
            </td>
          </tr>
        ))}
      </tbody>
    </Table>
  );
}

function Cluster({ profile, cluster }: { profile: string; cluster: Schemas["ClusterSummary"] }): JSX.Element {
  const place = { profile, name: cluster.name };
  const [pod, open] = useState<Pod | null>(null);
  const query = useQuery(cluster.name, 0, (signal) =>
    api.GET("/v1/machines/{profile}/clusters/{name}", { params: { path: place }, signal }),
  );
  return (
    <section aria-label={cluster.name}>
      <header>
        <h3>{cluster.name}</h3>
        <State trouble={cluster.health === "Ready" ? null : cluster.health} well="ready" />
        <span class="muted">
          {counted(cluster.nodes, "node")}
          {cluster.context && ` · context ${cluster.context}`}
        </span>
      </header>
      <Answer query={query}>
        {(details) => (
          <>
            <Table columns={["Node", "State", "Version"]}>
              <tbody>
                {details.nodes.map(({ name, trouble, version }) => (
                  <tr key={name}>
                    <th scope="row">{name}</th>
                    <td>
                      <State trouble={trouble} well="ready" />
                    </td>
                    <td>{version}</td>
                  </tr>
                ))}
              </tbody>
            </Table>
            <Pods pods={details.pods} open={open} />
            <Addresses details={details} />
          </>
        )}
      </Answer>
      {pod && <PodLog place={place} pod={pod} onClose={() => open(null)} />}
    </section>
  );
}

function OfRunning({ machine: { status, version } }: { machine: Machine }): JSX.Element {
  const { profile } = status;
  const ask = (signal: AbortSignal) =>
    api.GET("/v1/machines/{profile}/clusters", { params: { path: { profile } }, signal });
  return (
    <Answer query={useQuery(profile, version, ask, LIST_PAUSE_MS)}>
      {(all) =>
        all.length > 0 ? (
          <div>
            {all.map((cluster) => (
              <Cluster key={cluster.name} profile={profile} cluster={cluster} />
            ))}
          </div>
        ) : (
          <Empty title="There is no cluster yet">
            <p>
              Add one with <code>slipway {profile !== "default" && `--profile ${profile} `}cluster create</code>.
            </p>
          </Empty>
        )
      }
    </Answer>
  );
}

export function Clusters({ machine }: ScreenProps): JSX.Element {
  return (
    <>
      <h2>Clusters</h2>
      <WhileRunning machine={machine} what="clusters">
        <OfRunning machine={machine} />
      </WhileRunning>
    </>
  );
}

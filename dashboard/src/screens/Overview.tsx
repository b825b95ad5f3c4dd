import type { JSX } from "preact";
import { api, type Schemas } from "../api";
import { Chart, type Figure } from "../components/Chart";
import { Answer, Message } from "../components/parts";
import { PowerButtons, StateBadge } from "../components/power";
import type { Machine } from "../events";
import { counted, size } from "../format";
import { useQuery } from "../hooks";
import type { ScreenProps } from "./props";

const DOCTOR_PAUSE_MS = 60_000;
const rate = (bytes: number) => `${size(bytes)}/s`;
// biome-ignore format: a table.
const FIGURES: Figure[] = [
  { title: "CPU", least: 100, format: (percent) => `${percent}%`, lines: [["in use", "cpu_percent"]] },
  { title: "Memory", least: 2 ** 29, format: size, lines: [["in the guest", "memory_used_bytes"], ["of the host", "host_memory_bytes"]] },
  { title: "Disk", least: 2 ** 20, format: rate, lines: [["read", "read_bytes_per_second"], ["written", "written_bytes_per_second"]] },
  { title: "Network", least: 2 ** 16, format: rate, lines: [["received", "received_bytes_per_second"], ["sent", "sent_bytes_per_second"]] },
];

function facts({ status, samples }: Machine): string {
  if (!status.engine) return "Creating it takes the settings of `slipway up`. The first time takes minutes.";
  const used = samples.at(-1)?.disk_used_bytes;
  return [
    `${status.engine} on ${status.backend}`,
    counted(status.cpus ?? 0, "CPU"),
    `${size(status.memory_bytes)} of memory`,
    `${used === undefined ? "" : `${size(used)} of `}${size(status.disk_bytes)} of disk`,
    ...Object.entries(status.cluster_health).map(([name, health]) => `cluster ${name}: ${health}`),
  ].join(" · ");
}

function MachineCard({ machine }: { machine: Machine }): JSX.Element {
  const { status, steps, activity } = machine;
  return (
    <article class="card" aria-label={status.profile}>
      <header>
        <h3>
          <a href={`#/${status.profile}/overview`}>{status.profile}</a>
        </h3>
        <StateBadge state={status.state} />
        <PowerButtons status={status} />
      </header>
      <p class="muted">
        <Message text={facts(machine)} />
      </p>
      {steps.length > 0 && (
        <ol class="steps" aria-label="Progress" aria-live="polite">
          {steps.map((step) => (
            <li key={step} aria-current={step === activity?.step && "step"}>
              <Message text={step} /> {step === activity?.step && <span class="muted">{activity.detail}</span>}
            </li>
          ))}
        </ol>
      )}
      {status.error && (
        <p class="warning">
          <Message text={status.error} />
        </p>
      )}
      <Findings checks={status.problems} />
    </article>
  );
}

function Findings({ checks }: { checks: Schemas["Check"][] }): JSX.Element {
  return (
    <>
      {checks.map((check) => (
        <p key={check.name} class="warning">
          <b>{check.name}:</b> <Message text={check.detail} />
          <br />
          <span class="muted">
            Fix: <Message text={check.fix ?? ""} />
          </span>
        </p>
      ))}
    </>
  );
}

function Doctor({ machine: { status } }: { machine: Machine }): JSX.Element {
  const { profile } = status;
  const ask = (signal: AbortSignal) =>
    api.GET("/v1/machines/{profile}/doctor", { params: { path: { profile } }, signal });
  return (
    <Answer query={useQuery(profile, 0, ask, DOCTOR_PAUSE_MS)}>
      {({ checks, can_work, avoided }) => {
        const relevant = checks.filter((_, index) => !avoided.includes(index));
        const misses = relevant.filter(
          (check) => !check.ok && !status.problems.some(({ name }) => name === check.name),
        );
        return (
          <details class="card" open={!can_work}>
            <summary>
              {can_work ? "Slipway can run on this host." : "Slipway cannot run on this host."} Doctor has{" "}
              {counted(misses.length, "finding")}.
            </summary>
            <Findings checks={misses} />
          </details>
        );
      }}
    </Answer>
  );
}

export function Overview({ machine, machines }: ScreenProps): JSX.Element {
  return (
    <>
      <h2>Machines</h2>
      {machines.map((listed) => (
        <MachineCard key={listed.status.profile} machine={listed} />
      ))}
      {machine.samples.length > 0 && (
        <>
          <h2>What {machine.status.profile} uses</h2>
          <div class="charts">
            {FIGURES.map((figure) => (
              <Chart key={figure.title} figure={figure} samples={machine.samples} />
            ))}
          </div>
        </>
      )}
      <h2>Doctor</h2>
      <Doctor machine={machine} />
    </>
  );
}

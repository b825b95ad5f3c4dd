import type { JSX } from "preact";
import { api, type Schemas } from "../api";
import { Action } from "../components/Action";
import { NameForm } from "../components/NameForm";
import { Empty } from "../components/parts";
import { when } from "../format";
import type { ScreenProps } from "./props";

type Sandbox = Schemas["SandboxSummary"];

function lifetime(sandbox: Sandbox): string {
  switch (sandbox.state) {
    case "suspended":
      return "suspended, with changes in its working copy";
    case "needs_reset":
      return "stopped, because its reset did not finish";
    default:
      return `ends ${when(sandbox.expires)} unless it is used`;
  }
}

function Card({ sandbox }: { sandbox: Sandbox }): JSX.Element {
  const { name, parent } = sandbox;
  const options = { params: { path: { name } } };
  return (
    <article class="card" aria-label={name}>
      <header>
        <h3>{name}</h3>
        <span class="muted">
          {parent && `fork of ${parent} · `}
          {lifetime(sandbox)} · {sandbox.directory}
        </span>
        <div class="buttons">
          <NameForm label="A fork's name">
            {(fork) => (
              <Action
                submits
                label="Fork"
                subject={name}
                run={() => api.POST("/v1/sandboxes/{name}/forks/{fork}", { params: { path: { name, fork } } })}
              />
            )}
          </NameForm>
          <Action
            label="Reset"
            subject={name}
            question={{ title: `Reset ${name}?`, details: "All that has happened in it since it began is lost." }}
            run={() => api.POST("/v1/sandboxes/{name}/reset", options)}
          />
          <Action
            label="Delete"
            subject={name}
            kind="danger"
            question={{ title: `Delete ${name}?`, details: "All that is in it is lost. Its forks go on." }}
            run={() => api.DELETE("/v1/sandboxes/{name}", options)}
          />
        </div>
      </header>
      {sandbox.refusals.map(({ destination, reason, line }) => (
        <p key={destination + reason} class="warning">
          <b>{destination}</b> was refused, since {reason}. <code>{line}</code> allows it.
        </p>
      ))}
    </article>
  );
}

/** `all` has the oldest first. A later sandbox with the name of a fork's source is not that source. */
function Tree({ all, source }: { all: Sandbox[]; source?: Sandbox }): JSX.Element | null {
  const sourceOf = (fork: Sandbox) =>
    all.find((sandbox) => sandbox.name === fork.parent && sandbox.created <= fork.created);
  const forks = all.filter((sandbox) => sourceOf(sandbox) === source);
  return forks.length === 0 ? null : (
    <ul class="tree">
      {forks.map((fork) => (
        <li key={fork.name}>
          <Card sandbox={fork} />
          <Tree all={all} source={fork} />
        </li>
      ))}
    </ul>
  );
}

export function Sandboxes({ sandboxes }: ScreenProps): JSX.Element {
  return (
    <>
      <h2>Sandboxes</h2>
      <Tree all={sandboxes} />
      {sandboxes.length === 0 && (
        <Empty title="There is no sandbox">
          <p>
            Run <code>slipway sandbox create NAME</code> in a project's directory, and it shows here with its forks.
          </p>
        </Empty>
      )}
    </>
  );
}

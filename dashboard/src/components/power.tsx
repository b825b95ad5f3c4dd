// A machine's state, and what can be done about it.

import type { ComponentChildren, JSX } from "preact";
import { api, type Schemas } from "../api";
import type { Machine } from "../events";
import { Action } from "./Action";
import { Badge, Empty, type Tone } from "./parts";

/** Each state's tone, its meaning, and the label for `up` if that is the next step. */
const STATES: Record<Schemas["State"], [Tone, string, string?]> = {
  absent: ["idle", "There is no machine yet", "Create"],
  stopped: ["idle", "The machine is stopped", "Start"],
  suspended: ["idle", "The machine is suspended", "Resume"],
  asleep: ["idle", "The machine is asleep", "Wake"],
  starting: ["busy", "The machine is starting"],
  stopping: ["busy", "The machine is stopping"],
  running: ["good", "The machine is running"],
  failed: ["bad", "The machine has failed"],
  unresponsive: ["bad", "The machine does not answer"],
};

export function StateBadge({ state }: { state: Schemas["State"] }): JSX.Element {
  return <Badge tone={STATES[state][0]}>{state}</Badge>;
}

export function PowerButtons({ status: { profile, state } }: { status: Schemas["Status"] }): JSX.Element {
  const options = { params: { path: { profile } } };
  const up = STATES[state][2];
  const down = (force: boolean) =>
    api.POST("/v1/machines/{profile}/down", { params: { path: { profile }, query: { force } } });
  return (
    <div class="buttons">
      {up && (
        <Action
          key={up}
          label={up}
          subject={profile}
          kind="primary"
          run={() => api.POST("/v1/machines/{profile}/up", options)}
        />
      )}
      {state === "running" && (
        <Action label="Suspend" subject={profile} run={() => api.POST("/v1/machines/{profile}/suspend", options)} />
      )}
      {state === "failed" && (
        <Action label="Restart" subject={profile} run={() => api.POST("/v1/machines/{profile}/restart", options)} />
      )}
      {["running", "asleep", "failed"].includes(state) && (
        <Action label="Stop" subject={profile} run={() => down(false)} />
      )}
      {["starting", "stopping", "unresponsive"].includes(state) && (
        <Action
          label="Force stop"
          subject={profile}
          kind="danger"
          question={{
            title: `Power off ${profile} by force?`,
            details: "Whatever its containers have not yet written to the disk is lost.",
          }}
          run={() => down(true)}
        />
      )}
    </div>
  );
}

export function WhileRunning(props: { machine: Machine; what: string; children: ComponentChildren }): JSX.Element {
  const { status, activity } = props.machine;
  if (status.state === "running") return <>{props.children}</>;
  return (
    <Empty title={STATES[status.state][1]}>
      <p>
        {activity?.step ?? `Its ${props.what} show here while it runs.`}
        {status.state === "asleep" && " This page does not wake it."}
      </p>
      <PowerButtons status={status} />
    </Empty>
  );
}

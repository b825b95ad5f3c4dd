// The state that the server's event stream reports.

import { useState } from "preact/hooks";
import { ApiError, api, linesOf, type Schemas, token } from "./api";
import { pause, useTask } from "./hooks";

const SAMPLES = 150;
const RETRY_MS = 2000;

export type Sample = Schemas["Usage"] & { time: number };

export interface Machine {
  status: Schemas["Status"];
  activity: Schemas["Activity"] | null;
  /** The steps that the current command has taken. */
  steps: string[];
  samples: Sample[];
  snapshots: Schemas["SnapshotSummary"][];
  /** Grows whenever what is in the machine may have changed. */
  version: number;
}

export interface World {
  connection: "opening" | "open" | "lost" | "refused";
  machines: Map<string, Machine>;
  sandboxes: Schemas["SandboxSummary"][];
}

function changed(machine: Machine, event: Schemas["Event"]): Partial<Machine> {
  const version = machine.version + 1;
  switch (event.type) {
    case "status": {
      const { status } = event;
      const samples = ["running", "starting"].includes(status.state) ? machine.samples : [];
      return { status, version, samples, ...(status.activity ? {} : { activity: null, steps: [] }) };
    }
    case "progress": {
      const steps = new Set([...machine.steps, event.activity?.step ?? ""]);
      return { activity: event.activity, steps: event.activity ? [...steps].filter(Boolean) : [] };
    }
    case "usage":
      return { samples: [...machine.samples.slice(1 - SAMPLES), { ...event.usage, time: Date.now() / 1000 }] };
    case "snapshots":
      return { snapshots: event.snapshots, version };
    default:
      return { version };
  }
}

function apply(world: World, event: Schemas["Event"]): World {
  if (event.type === "sandboxes") return { ...world, sandboxes: event.sandboxes };
  const profile = event.type === "status" ? event.status.profile : event.profile;
  const fresh = (status: Schemas["Status"]): Machine => ({
    status,
    activity: status.activity,
    steps: status.activity?.step ? [status.activity.step] : [],
    samples: [],
    snapshots: [],
    version: 0,
  });
  const machine = world.machines.get(profile) ?? (event.type === "status" ? fresh(event.status) : undefined);
  if (!machine) return world;
  return { ...world, machines: new Map(world.machines).set(profile, { ...machine, ...changed(machine, event) }) };
}

export function useWorld(): World {
  const [world, setWorld] = useState<World>({ connection: "opening", machines: new Map(), sandboxes: [] });
  useTask(token(), async (signal) => {
    while (!signal.aborted) {
      let connection: World["connection"] = "lost";
      try {
        for await (const lines of linesOf(api.GET("/v1/events", { parseAs: "stream", signal }))) {
          const events: Schemas["Event"][] = lines.map((line) => JSON.parse(line));
          setWorld((old) => events.reduce(apply, { ...old, connection: "open" }));
        }
      } catch (error) {
        if (error instanceof ApiError && error.status === 403) connection = "refused";
      }
      if (!signal.aborted) setWorld((old) => ({ ...old, connection }));
      await pause(RETRY_MS);
    }
  });
  return world;
}

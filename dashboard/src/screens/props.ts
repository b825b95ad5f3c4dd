import type { Schemas } from "../api";
import type { Machine } from "../events";

export interface ScreenProps {
  /** The selected machine. Its version also grows with each action of this page. */
  machine: Machine;
  machines: Machine[];
  sandboxes: Schemas["SandboxSummary"][];
}

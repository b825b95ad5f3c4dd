import type { JSX } from "preact";
import { api, type Schemas } from "../api";
import { Action } from "../components/Action";
import { NameForm } from "../components/NameForm";
import { Empty, Table } from "../components/parts";
import { size, when } from "../format";
import type { ScreenProps } from "./props";

const SNAPSHOT = "/v1/machines/{profile}/snapshots/{name}";

function Row({ profile, snapshot }: { profile: string; snapshot: Schemas["SnapshotSummary"] }): JSX.Element {
  const { name, created } = snapshot;
  const options = { params: { path: { profile, name } } };
  return (
    <tr>
      <th scope="row">{name}</th>
      <td>{when(created)}</td>
      <td>{snapshot.has_memory ? "disk and memory" : "disk"}</td>
      <td class="size">{size(snapshot.stored_bytes)}</td>
      <td class="buttons">
        <Action
          label="Restore"
          subject={name}
          question={{
            title: `Go back to ${name}?`,
            details: `All that has happened in ${profile} since it was saved, ${when(created)}, is lost.`,
          }}
          run={() => api.POST(`${SNAPSHOT}/restore`, options)}
        />
        <Action
          label="Delete"
          subject={name}
          kind="danger"
          question={{
            title: `Delete ${name}?`,
            details: "The machine stays as it is, and cannot go back there any more.",
          }}
          run={() => api.DELETE(SNAPSHOT, options)}
        />
      </td>
    </tr>
  );
}

export function Snapshots({ machine: { status, snapshots, activity } }: ScreenProps): JSX.Element {
  const { profile } = status;
  const replacing = (name: string) =>
    snapshots.some((snapshot) => snapshot.name === name)
      ? { title: `Replace ${name}?`, details: "The snapshot that has this name is lost." }
      : undefined;
  return (
    <>
      <h2>Snapshots</h2>
      <div class="toolbar">
        {status.state !== "absent" && (
          <NameForm label="The snapshot's name">
            {(name) => (
              <Action
                submits
                label="Save"
                kind="primary"
                question={replacing(name)}
                run={() => api.PUT(SNAPSHOT, { params: { path: { profile, name } } })}
              />
            )}
          </NameForm>
        )}
        <span class="muted" role="status">
          {activity?.step}
        </span>
      </div>
      {snapshots.length > 0 ? (
        <Table columns={["Name", "Saved", "Holds", "Size", "Actions"]}>
          <tbody>
            {snapshots.map((snapshot) => (
              <Row key={snapshot.name} profile={profile} snapshot={snapshot} />
            ))}
          </tbody>
        </Table>
      ) : (
        <Empty title="There is no snapshot yet">
          <p>
            {status.state === "absent"
              ? "Create the machine in the overview first."
              : "Save one to come back to the machine as it is now, with all that runs in it."}
          </p>
        </Empty>
      )}
    </>
  );
}

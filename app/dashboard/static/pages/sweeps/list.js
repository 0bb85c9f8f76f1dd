// The list of sweeps.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { badge, heading } from "../../parts/blocks.js";
import { link } from "../../parts/buttons.js";
import { listing } from "../../parts/listing.js";
import { empty } from "../../parts/states.js";
import { heldOut } from "./sweep.js";

const newSweep = () => link("New sweep", "#/sweeps/new", { icon: "plus", primary: true });

export default async function sweeps({ signal }) {
  const columns = {
    Sweep: (sweep) => h("a.clipped", { href: `#/sweeps/${sweep.id}` }, format.sweepName(sweep)),
    Status: (sweep) => badge(sweep.status),
    "Best trial": ({ best, measure }) => [
      h("span.on-phones", "Best "),
      best && h("span.muted", `${measure} `),
      heldOut(best, measure),
    ],
    Created: (sweep) => format.ago(sweep.created_at),
  };
  const text = "Start one here, or with the Sweep button of a project that you want to improve.";
  const nothing = empty("sliders", "No sweeps yet", text, newSweep());
  const [list] = await listing("sweeps", "Sweeps", columns, nothing, signal);
  return [
    heading("Sweeps", "Each trains a job with several settings, and names the best.", newSweep()),
    list,
  ];
}

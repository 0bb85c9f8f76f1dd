// The signed-in key and its limits, what each key has used, and the plans that are waiting or running.

import { api } from "../api.js";
import { h, redrawer } from "../dom.js";
import * as format from "../format.js";
import { every } from "../live.js";
import { badge, card, figures, heading, meter, prose, table } from "../parts/blocks.js";
import { linkNotice } from "../parts/states.js";
import { ENDED, outlook } from "../parts/status.js";

const PERIOD_DAYS = 30;

export default async function usage({ signal }) {
  const [content, [trouble, onLink]] = [h(".stack"), linkNotice()];
  const since = new Date(Date.now() - (PERIOD_DAYS - 1) * 86_400_000).toISOString().slice(0, 10);
  const draw = redrawer(content, (current, recent, always, plans, keys) => [
    keyCard(current),
    usageCard(`Last ${PERIOD_DAYS} days`, recent),
    usageCard("All time", always),
    plansCard(plans.filter((plan) => !ENDED.includes(plan.status))),
    keys && keysCard(keys.filter((key) => !key.revoked_at)),
  ]);
  async function refresh() {
    const current = await api("keys/current", { signal });
    const paths = [`usage?since=${since}`, "usage", "plans", ...(current.key?.admin ? ["keys"] : [])];
    draw(current, ...(await Promise.all(paths.map(async (path) => (await api(path, { signal })).data))));
  }
  await refresh();
  every(3, signal, refresh, onLink);
  return [
    heading("Usage", "Your key's limits, and the device time and tokens that jobs have used."),
    trouble,
    content,
  ];
}

const time = (seconds) => (seconds ? format.duration(seconds) : format.NONE);

const role = (key) => (key.admin ? "Admin" : key.metrics_only ? "Metrics only" : "User");

// A key's limit on each of these is named `max_` and the same.
const LIMITED = [
  ["running_jobs", "Running jobs", format.count],
  ["queued_jobs", "Queued jobs", format.count],
  ["stored_bytes", "Storage", format.bytes],
];

function keyCard({ key, ...used }) {
  const entries = LIMITED.map(([name, label, shown]) => {
    const limit = key?.[`max_${name}`];
    if (limit == null) return [label, shown(used[name]), "No limit"];
    const share = used[name] < limit ? used[name] / limit : 1;
    return [label, shown(used[name]), [`of ${shown(limit)}`, meter(share, label, share === 1 && "paused")]];
  });
  const priority = ["Highest priority", key?.max_priority ?? "Any"];
  const keyless =
    "Anyone on this machine can use it. `loraworks keys create NAME --admin` makes the first key.";
  return card(
    key ? `Signed in as ${key.name}` : "This service has no keys",
    key && h("span.tag.info", role(key)),
    !key && h("p.muted", prose(keyless)),
    h(".limits", figures([...entries, priority])),
  );
}

function keysCard(keys) {
  const title = "Every key's limits";
  const limits = [...LIMITED, ["priority", "Highest priority", format.count]];
  const rows = keys.map((key) => [
    key.name,
    role(key),
    ...limits.map(([name, , shown]) => shown(key[`max_${name}`])),
  ]);
  return card(
    title,
    null,
    table(title, ["Key", "Role", ...limits.map(([, label]) => label)], rows),
    h("p.hint", prose("A dash means no limit. `loraworks keys update NAME` changes a key's limits.")),
  );
}

function usageCard(title, keys) {
  const rows = keys.map(({ name, device_seconds: seconds, tokens, devices }) => [
    name ?? "No key",
    time(seconds),
    format.count(tokens),
    Object.entries(devices)
      .map(([device, share]) => `${device}: ${time(share)}`)
      .join(", "),
  ]);
  const headings = ["Key", "Device time", "Tokens", "By device"];
  return card(title, null, rows.length ? table(title, headings, rows) : h("p.muted", "No job has run."));
}

function plansCard(plans) {
  const title = "Plans in the queue";
  const rows = plans.map((plan) => [
    format.modelName(plan.base_model),
    badge(plan.status),
    plan.queue_note ? prose(plan.queue_note) : outlook(plan),
    format.ago(plan.created_at),
  ]);
  return rows.length > 0 && card(title, null, table(title, ["Model", "Status", "Outlook", "Asked"], rows));
}

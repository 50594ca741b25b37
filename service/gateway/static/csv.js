// Flows as a CSV file that a spreadsheet neither runs nor rounds.

const FIELDS = [
  "score",
  "anomalous",
  "timestamp",
  "proto",
  "src_ip",
  "src_port",
  "dest_ip",
  "dest_port",
  "icmp_type",
  "icmp_code",
  "vlan",
  "tunnel_id",
  "flow_id",
  "window",
  "community_id",
  "app_proto",
  "name",
  "duration",
  "pkts_toserver",
  "pkts_toclient",
  "bytes_toserver",
  "bytes_toclient",
];
const BYTE_ORDER_MARK = "\ufeff"; // without it, Excel reads UTF-8 as a legacy code page
// Where the list separator is ";" or a tab, a spreadsheet starts a new cell there, quotes or not.
const FORMULA = /(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g;
const SPECIAL = /[",;\t\r\n]/;

function cell(value) {
  if (typeof value !== "string") return Array.isArray(value) ? value.join(" ") : (value ?? "");
  const text = value.replace(FORMULA, "$1'");
  return SPECIAL.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** With `fileOf`, the last column names each flow's file. */
export function csvOf(flows, fileOf) {
  const detectors = Object.keys(flows.find((flow) => flow.scores)?.scores ?? {});
  const columns = Object.entries({
    ...Object.fromEntries(FIELDS.map((name) => [name, (flow) => flow[name]])),
    flow_id: (flow) => `'${flow.flow_id}`, // a spreadsheet keeps 15 digits of a number
    ...Object.fromEntries(detectors.map((name) => [name, (flow) => flow.scores?.[name]])),
    reasons: (flow) => flow.reasons?.map((reason) => reason.text).join(" | "),
    ...(fileOf && { file: fileOf }),
  });
  const header = columns.map(([name]) => name).join();
  const lines = flows.map((flow) => columns.map(([, valueOf]) => cell(valueOf(flow))).join());
  return new Blob([BYTE_ORDER_MARK, [header, ...lines, ""].join("\r\n")], { type: "text/csv" });
}

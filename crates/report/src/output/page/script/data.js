// Unpacks what `columns.rs` has written, and adds the indices that the views need.

/**
 * @typedef {object} Side One recording.
 * @property {string} name
 * @property {string | null} command
 * @property {string | null} machine
 * @property {string | null} date
 * @property {number | null} began Local time at zero, as milliseconds of UTC.
 * @property {string} headline
 * @property {string} stacks
 * @property {Span[]} pauses
 * @property {boolean} hasAllCpus
 * @property {number | null} interval
 * @property {boolean} isClock
 * @property {boolean} isLossless
 * @property {boolean} seesAll
 *
 * @typedef {object} Lane One thread.
 * @property {number} side
 * @property {number} pid
 * @property {number} tid
 * @property {string} name
 * @property {string[]} otherNames
 * @property {string} process
 * @property {boolean} isIdle It only waits for work.
 * @property {boolean} isMain
 * @property {boolean} hasPath
 *
 * @typedef {object} Key A row of the table of waits, of routes or of changes.
 * @property {string} state
 * @property {string} name
 * @property {string} detail
 * @property {number | null} [function]
 * @property {number | null} [slack]
 * @property {[string, string, string][]} [steps]
 *
 * @typedef {object} Waker
 * @property {string} verb
 * @property {string} name
 * @property {string} function
 * @property {number | null} tid
 * @property {number | null} lane
 * @property {number | null} node
 * @property {boolean} isInferred
 *
 * @typedef {object} SourceFile
 * @property {string} path
 * @property {string | null} note
 * @property {Record<string, string>} text By line.
 * @property {Record<string, number[]>} excerpts The lines to show, by name.
 * @property {number[]} strangers The names that it does not have where it should.
 *
 * @typedef {"wall" | "cpu" | "waits" | "path"} View
 * @typedef {"sample" | "event" | "ns"} Unit
 * @typedef {[number, number]} Span Nanoseconds since the recording began.
 *
 * @typedef {object} Header
 * @property {Side[]} sides Two in a comparison.
 * @property {View[]} views
 * @property {string[]} notes
 * @property {Unit} cpuUnit
 * @property {string} event
 * @property {boolean} byShare
 * @property {boolean} hasWakers
 * @property {string | null} arguments
 * @property {string} filters
 * @property {[number, number]} margins How far from a range a merged wait's stack may be: plain, and estimated.
 * @property {number} step Of a coarse timeline, or 0.
 * @property {[string, string[], string, string][]} names Each with its shorter forms, its binary and its category.
 * @property {Record<string, SourceFile>} files
 * @property {Lane[]} lanes
 * @property {Key[]} keys
 * @property {Waker[]} wakers
 * @property {[string, number, boolean][]} columns
 */

const WIDE = /** @type {const} */ (["eventStart", "eventLength", "eventAmount", "eventWokenAfter", "rowTypicalWait"]);
const BYTES = /** @type {const} */ (["rowRole", "rowFlags", "eventFlags"]);

/**
 * A node's descendants come right after it. A track is a lane, or a lane's critical path if it is
 * beyond the lanes. Events are in the order of their tracks and their starts.
 *
 * @typedef {"nodeUp" | "nodeSite" | "siteLabel" | "siteFile" | "siteLine" | "rowTrack" | "rowLeaf" | "rowCountedUp"
 *   | "rowGroup" | "rowKey" | "rowSight" | "eventRow" | "eventCount" | "eventWaker"} Narrow
 * @typedef {Record<Narrow, Int32Array> & Record<(typeof WIDE)[number], Float64Array>
 *   & Record<(typeof BYTES)[number], Uint8Array>} Columns
 * @typedef {Header & Columns & ReturnType<typeof index>} Data
 */

/** As in `tracks.rs`. */
export const Role = { SAMPLE: 0, RAN: 1, WAIT: 2, SWITCHED: 3, UNSAMPLED: 4 };
export const EventFlag = { MERGED: 1, BORROWED: 2, ESTIMATED: 4, TIMELESS: 8, COARSE: 16 };
/** As in `rows.rs`. */
export const RowFlag = { KEPT: 2, INFERRED: 4, CUT: 8, QUEUED: 16 };

/**
 * @param {string} base64
 * @returns {Promise<Data>}
 */
export async function load(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let offset = 4 + new DataView(bytes.buffer).getUint32(0, true);
  /** @type {Header} */
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(4, offset)));
  const scratch = new Float64Array(Math.max(...header.columns.map((it) => it[1])));
  const entries = header.columns.map(([name, count, byDifference]) => {
    const isNamed = (/** @type {string} */ it) => it === name;
    const values = scratch.subarray(0, count);
    offset = decode(bytes, offset, values, byDifference);
    return [
      name,
      WIDE.some(isNamed) ? values.slice() : BYTES.some(isNamed) ? new Uint8Array(values) : new Int32Array(values),
    ];
  });
  /** @type {Columns} */
  const columns = Object.fromEntries(entries);
  return { ...header, ...columns, ...index(header, columns) };
}

/**
 * Fills `column` with zigzag varints, and returns where they end. They have over 32 bits.
 * @param {Uint8Array} bytes
 * @param {number} offset
 * @param {Float64Array} column
 * @param {boolean} byDifference
 */
function decode(bytes, offset, column, byDifference) {
  let last = 0;
  for (let at = 0; at < column.length; at++) {
    let byte = bytes[offset++];
    const isNegative = byte & 1;
    let size = (byte & 127) >> 1;
    for (let scale = 64; byte > 127; scale *= 128) {
      byte = bytes[offset++];
      size += (byte & 127) * scale;
    }
    column[at] = last = (byDifference ? last : 0) + (isNegative ? -size - 1 : size);
  }
  return offset;
}

/**
 * @param {Header} header
 * @param {Columns} columns
 */
function index({ lanes, names, sides }, columns) {
  const { nodeUp, nodeSite, siteLabel, eventRow, eventStart, eventLength, eventAmount, eventFlags } = columns;
  const { rowTrack, rowRole, rowFlags } = columns;
  const parent = nodeUp.map((up, node) => node - up);
  /** Twice the number of a node's name, plus 1 if it is inlined. The root has -1. */
  const label = nodeSite.map((site, node) => (node === 0 ? -1 : siteLabel[site]));
  /** The first node that is no descendant. */
  const after = nodeUp.map((_, node) => node + 1);
  for (let node = after.length - 1; node > 0; node--) after[parent[node]] = Math.max(after[parent[node]], after[node]);

  const trackStart = new Int32Array(2 * lanes.length + 1);
  const hasSwitches = sides.map(() => false);
  let [first, last] = [Infinity, -Infinity];
  for (let event = 0; event < eventRow.length; event++) {
    const track = rowTrack[eventRow[event]];
    eventAmount[event] += eventLength[event];
    trackStart[track + 1]++;
    if (eventFlags[event] & EventFlag.TIMELESS) continue;
    first = Math.min(first, eventStart[event]);
    last = Math.max(last, eventStart[event] + eventLength[event] + 1);
  }
  for (let track = 1; track < trackStart.length; track++) trackStart[track] += trackStart[track - 1];
  rowRole.forEach((role, row) => {
    if (role === Role.RAN) hasSwitches[lanes[rowTrack[row] % lanes.length].side] = true;
  });
  return {
    parent,
    label,
    after,
    /** The node at which a row ends in tables: for a wait, its innermost user frame. */
    rowCounted: columns.rowLeaf.map((leaf, row) => leaf - columns.rowCountedUp[row]),
    trackStart,
    cutRows: indicesOf(rowFlags.length, (row) => (rowFlags[row] & RowFlag.CUT) !== 0),
    /** The events of waits, in their order. */
    waits: indicesOf(eventRow.length, (event) => rowRole[eventRow[event]] === Role.WAIT),
    hasSwitches,
    /** By name: it is a frame of a stack, and no thread, state or reason. */
    isFrame: Uint8Array.from(names, (it) => Number(!["group", "wait", "missing"].includes(it[3]))),
    /** @type {Span} */
    extent: first < last ? [first, last] : [0, 1],
    isComparison: sides.length > 1,
  };
}

/**
 * @param {number} count
 * @param {(index: number) => boolean} isWanted
 */
function indicesOf(count, isWanted) {
  const found = [];
  for (let index = 0; index < count; index++) if (isWanted(index)) found.push(index);
  return new Int32Array(found);
}

/**
 * The first index at which a rising list is above `value`.
 * @param {ArrayLike<number>} list
 * @param {number} value
 */
export function firstAbove(list, value) {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (list[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * The events of a track that are waits.
 * @param {Data} data
 * @param {number} track
 */
export function waitsOf({ waits, trackStart }, track) {
  return waits.subarray(firstAbove(waits, trackStart[track] - 1), firstAbove(waits, trackStart[track + 1] - 1));
}

/**
 * Whether an event is one wait, with its own stack and its exact time.
 * @param {Data} data
 * @param {number} event
 */
export function isSingleWait(data, event) {
  const isWait = data.rowRole[data.eventRow[event]] === Role.WAIT;
  return isWait && data.eventFlags[event] === 0 && data.eventCount[event] === 1 && data.eventLength[event] > 0;
}

/** @param {Lane} lane */
export const laneName = (lane) => `${lane.name}-${lane.tid}`;

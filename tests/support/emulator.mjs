// Serves one of `emulate`'s services on loopback, prints its URL, and ends with its standard input.
// Usage: node emulator.mjs PACKAGE_DIRECTORY SERVICE SEED_JSON
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

const [directory, service, seed] = process.argv.slice(2);
const { createEmulator } = await import(`${directory}/dist/api.js`);

// The emulator's schema for Linear has flat filters, and no relatives, branch names or project slugs.
const MISSING_FIELDS = /\b(branchName|(?:parent|children|inverseRelations|project)\b(?:\([^)]*\))? (?=\{))/;
const EMPTY = { nodes: [], pageInfo: { hasNextPage: false } };

/** @param {string} query @returns {string} */
function withoutMissingFields(query) {
  const found = MISSING_FIELDS.exec(query);
  if (!found) return query;
  let end = found.index + found[0].length;
  for (let depth = 0; query[end] === "{" || depth > 0; end++) {
    depth += { "{": 1, "}": -1 }[query[end]] ?? 0;
  }
  return query.slice(0, found.index) + withoutMissingFields(query.slice(end));
}

/** @typedef {{team: {key: object}, state: {or: {name: object}[]}, labels?: {some: {name: object}}}} Terms */

/** @param {{and: Partial<Terms>[]}} filter */
function flattened({ and: terms }) {
  /** @type {Terms} */
  const { team, state, labels } = Object.assign({}, ...terms);
  return { or: state.or.map(({ name }) => ({ team: team.key, state: name, labels: labels?.some.name })) };
}

/**
 * @param {string} emulator
 * @param {import("node:http").IncomingMessage} request
 * @param {import("node:http").ServerResponse} response
 */
async function bridge(emulator, request, response) {
  const { query, variables } = /** @type {{query: string, variables: any}} */ (await json(request));
  if (variables?.filter?.and) variables.filter = flattened(variables.filter);
  const answer = await fetch(emulator + request.url, {
    method: "POST",
    headers: { authorization: request.headers.authorization ?? "", "content-type": "application/json" },
    body: JSON.stringify({ query: withoutMissingFields(query), variables }),
  });
  const body = await answer.json();
  if (body.data?.issue) Object.assign(body.data.issue, { children: EMPTY, inverseRelations: EMPTY });
  response.writeHead(answer.status, { "content-type": "application/json" }).end(JSON.stringify(body));
}

/** @param {string} url */
const onLoopback = (url) => url.replace("localhost", "127.0.0.1");
let url = onLoopback((await createEmulator({ service, port: 0, hostname: "127.0.0.1", seed: JSON.parse(seed) })).url);
if (service === "linear") {
  const server = createServer(bridge.bind(null, url)).listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  url = `http://127.0.0.1:${port}`;
}
console.log(url);
process.stdin.on("end", () => process.exit()).resume();

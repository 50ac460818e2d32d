// Prints the schemas that the installed zod writes. See test_generated_schemas.py.
const load = require("node:module").createRequire(`${process.cwd()}/`);
const { z } = load("zod");
const { version } = load("zod/package.json");
const convert = z.toJSONSchema ?? load("zod-to-json-schema").zodToJsonSchema;

const pet = (kind) => z.object({ kind: z.literal(kind), age: z.number().int().optional() });
const tree = z.object({ children: z.array(z.lazy(() => tree)).max(1) });
const types = {
  email: z.string().email(),
  url: z.string().url(),
  uuid: z.string().uuid(),
  cuid2: z.string().cuid2(),
  ulid: z.string().ulid(),
  base64: z.string().base64(),
  datetime: z.string().datetime(),
  duration: z.string().duration(),
  prefix: z.string().startsWith("a").endsWith("z").max(9),
  integer: z.number().int(),
  positive: z.number().positive(),
  record: z.record(z.string(), z.boolean()),
  "record with enum keys": z.record(z.enum(["a", "b"]), z.number()),
  "record with patterned keys": z.record(z.string().regex(/^[a-c]+$/), z.number()),
  "tagged union": z.discriminatedUnion("kind", [pet("cat"), pet("dog")]),
  nullish: z.string().nullish(),
  tuple: z.tuple([z.string(), z.boolean()]),
  "loose object": z.object({ a: z.null() }).passthrough(),
  tree,
  anything: z.any(),
};
for (const [name, type] of Object.entries(types)) {
  const schema = convert(z.object({ value: type }));
  console.log(JSON.stringify({ by: `zod ${version}`, name, schema }));
}

// Writes zod_schemas.json. With zod 4 installed: node tests/zod_schemas.cjs > tests/zod_schemas.json
const { z } = require("zod");

const word = z.string().max(12);
const tree = z.object({ name: word, get children() { return z.array(tree).max(2); } });
const shapes = {
  person: z.object({ name: word.min(1), age: z.int().min(0).max(120), nickname: word.optional() }),
  nullable: z.object({ note: word.nullable(), score: z.number().min(0).max(1).nullish() }),
  choices: z.object({ colour: z.enum(["red", "green"]), version: z.literal(2), on: z.boolean().default(true) }),
  integer: z.object({ any: z.int(), positive: z.int().positive(), fives: z.int().min(0).max(100).multipleOf(5) }),
  tagged: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("circle"), radius: z.number().gt(0).lt(10) }),
    z.object({ kind: z.literal("text"), text: word }),
  ]),
  union: z.array(z.union([word, z.boolean(), z.null()])).min(1).max(3),
  tuple: z.object({ at: z.tuple([z.int().min(-90).max(90), word]) }),
  record: z.record(z.enum(["left", "right"]), z.boolean()),
  both: z.intersection(z.looseObject({ a: z.boolean() }), z.looseObject({ b: z.null() })),
  affixes: z.object({ code: z.string().regex(/^[A-Z]{2}-\d{3}$/), file: z.string().endsWith(".py") }),
  ids: z.object({ id: z.uuid(), address: z.ipv4() }),
  times: z.object({ day: z.iso.date(), moment: z.iso.datetime() }),
  email: z.object({ to: z.email() }),
  tree,
};
const entries = Object.entries(shapes).flatMap(([name, shape]) =>
  ["draft-7", "draft-2020-12"].map((target) => [`${name} ${target}`, z.toJSONSchema(shape, { target })]),
);

console.log(`{\n${entries.map((entry) => entry.map((part) => JSON.stringify(part)).join(": ")).join(",\n")}\n}`);

//! Seeded queries and writes over three tables that have a column of each kind.
//!
//! Each query has one right set of rows: only integers are sorted, grouped or returned by what could pick among equals.

use fastrand::Rng;

use super::Argument;

pub const TABLES: [&str; 3] = ["a", "b", "c"];

/// A column's name, its type, the family that it can be compared with, and its values. Some of those are equal.
type Kind = (&'static str, &'static str, &'static str, &'static [&'static str]);

const NUMBERS: &[&str] = &["0", "1", "2", "3"];
const WORDS: &[&str] = &["ab", "AB", "ab ", "cd", "1", "01"];

const ON_SQLITE: &[Kind] = &[
    ("t", "text", "any", WORDS),
    ("blind", "text COLLATE NOCASE", "any", WORDS),
    ("padded", "text COLLATE RTRIM", "any", WORDS),
    ("n", "numeric", "any", &["1", "1.0", "1.5", "ab", "2e0"]),
    ("f", "real", "any", &["1", "1.5", "0.1", "-0.0", "0"]),
    ("bytes", "blob", "any", WORDS),
    ("loose", "", "any", WORDS),
    ("flag", "boolean", "any", &["0", "1"]),
    ("day", "date", "any", &["2020-01-01", "2020-01-02"]),
];

const ON_POSTGRES: &[Kind] = &[
    ("t", "text", "text", WORDS),
    ("v", "varchar", "text", WORDS),
    ("ci", "citext", "text", WORDS),
    ("padded", "char(4)", "text", WORDS),
    ("blind", "text COLLATE blind", "blind", WORDS),
    ("n", "numeric", "number", &["1", "1.0", "1.5", "1.50", "2"]),
    ("f", "float8", "number", &["1", "1.5", "-0", "0", "NaN"]),
    ("small", "tiny", "number", NUMBERS),
    (
        "u",
        "uuid",
        "uuid",
        &[
            "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
            "A0EEBC999C0B4EF8BB6D6BB9BD380A11",
            "00000000000000000000000000000000",
        ],
    ),
    ("day", "date", "time", &["2020-01-01", "January 1, 2020", "2020-01-02"]),
    ("at", "timestamptz", "time", &["2020-01-01 00:00+00", "2020-01-01 01:00+01", "2020-01-02"]),
    ("span", "interval", "span", &["1 day", "24 hours", "1 hour"]),
    ("flag", "boolean", "flag", &["t", "yes", "f"]),
    ("mood", "mood", "mood", &["sad", "glad"]),
    ("bytes", "bytea", "bytes", &["ab", "\\x6162", "cd"]),
    ("list", "integer[]", "list", &["{1,2}", "{ 1, 2 }", "{}"]),
    ("doc", "jsonb", "doc", &["{\"a\": 1}", "{\"a\": 1.0}", "[]"]),
    ("price", "money", "price", &["1", "1.00", "2"]),
];

/// What every table and subquery has. `note` is text with no tag.
const INTEGERS: [&str; 3] = ["id", "x", "y"];

/// An item of a FROM.
#[derive(Clone)]
struct Item {
    name: String,
    /// It has a column of each kind, and not only the integers.
    is_wide: bool,
}

pub struct RandomSql {
    pub random: Rng,
    is_sqlite: bool,
    kinds: &'static [Kind],
    arguments: Vec<Argument>,
    names: usize,
    has_cte: bool,
}

impl RandomSql {
    pub fn new(seed: u64, is_sqlite: bool) -> Self {
        let kinds = if is_sqlite { ON_SQLITE } else { ON_POSTGRES };
        Self { random: Rng::with_seed(seed), is_sqlite, kinds, arguments: Vec::new(), names: 0, has_cte: false }
    }

    pub fn schema(&self) -> String {
        let types = "CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN tiny AS smallint;
                     CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);";
        let columns: String = self.kinds.iter().map(|(name, kind, ..)| format!(", {name} {kind}")).collect();
        let table = |table: &&str| {
            let indexes =
                self.kinds.iter().map(|(name, ..)| format!("CREATE INDEX {table}_{name} ON {table} ({name});"));
            // One has no key.
            let key = if *table == "c" { "" } else { "PRIMARY KEY" };
            format!(
                "CREATE TABLE {table} (id bigint {key}, x integer, y bigint, note text{columns}); {}",
                String::from_iter(indexes)
            )
        };
        format!(
            "{} {} CREATE VIEW joined AS SELECT a.id, b.x, a.y FROM a LEFT JOIN b ON b.y = a.x",
            if self.is_sqlite { "" } else { types },
            String::from_iter(TABLES.iter().map(table))
        )
    }

    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.random.usize(..among.len())].clone()
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    fn stored(&mut self, values: &[&str]) -> String {
        match self.pick(values) {
            _ if self.one_in(8) => "NULL".into(),
            value if self.is_sqlite && value.parse::<f64>().is_ok() && self.random.bool() => value.into(),
            value if self.is_sqlite && self.one_in(10) => format!("CAST('{value}' AS blob)"),
            value => format!("'{value}'"),
        }
    }

    /// Puts a new row in place of any that has this `id`.
    pub fn replace(&mut self, table: &str, id: u8) -> String {
        let pools = [NUMBERS, NUMBERS, WORDS].into_iter().chain(self.kinds.iter().map(|kind| kind.3));
        let values: Vec<String> = pools.map(|values| self.stored(values)).collect();
        format!("DELETE FROM {table} WHERE id = {id}; INSERT INTO {table} VALUES ({id}, {});", values.join(", "))
    }

    /// Gives the table too.
    pub fn write(&mut self) -> (&'static str, String) {
        let (table, id) = (self.pick(&TABLES), self.random.u8(..6));
        let (column, values) = match self.pick(self.kinds) {
            _ if self.random.bool() => (self.pick(&["x", "y"]), NUMBERS),
            _ if self.one_in(6) => ("note", WORDS),
            (name, .., values) => (name, values),
        };
        let sql = match self.random.u8(..10) {
            0 => format!("DELETE FROM {table} WHERE id = {id};"),
            1..4 => self.replace(table, id),
            4 => format!("UPDATE {table} SET {column} = {} WHERE x = {id};", self.stored(values)),
            _ => format!("UPDATE {table} SET {column} = {} WHERE id = {id};", self.stored(values)),
        };
        (table, sql)
    }

    pub fn query(&mut self) -> (String, Vec<Argument>) {
        (self.names, self.has_cte) = (0, false);
        let with = if self.one_in(6) { format!("WITH shared AS ({}) ", self.subquery(&[], 1)) } else { String::new() };
        self.has_cte = !with.is_empty();
        let (from, items) = self.from(&[], 2);
        let mut columns = vec![self.integer(&items), self.integer(&items)];
        match self.random.u8(..8) {
            0 | 1 => columns.push(self.scalar(&items, 1)),
            2 => columns.push(format!("{}.*", self.pick(&items).name)),
            3 => columns = vec!["count(*)".into(), format!("sum({})", self.integer(&items))],
            _ => {}
        }
        let sql =
            format!("{with}SELECT {} FROM {from} WHERE {}", columns.join(", "), self.conditions(&items, &items, 2));
        (sql, std::mem::take(&mut self.arguments))
    }

    fn bind(&mut self, argument: Argument) -> String {
        self.arguments.push(argument);
        format!("${}", self.arguments.len())
    }

    fn number(&mut self) -> String {
        let number = self.random.i64(0..4);
        match self.random.u8(..12) {
            0..3 => number.to_string(),
            3 => format!("'{number}'"),
            4 => format!("{number}.0"),
            5 => self.bind(Argument::Float(number as f64)),
            _ => self.bind(Argument::Int(number)),
        }
    }

    fn integer(&mut self, items: &[Item]) -> String {
        format!("{}.{}", self.pick(items).name, self.pick(&INTEGERS))
    }

    fn item(&mut self, outer: &[Item], depth: u8) -> (String, Item) {
        self.names += 1;
        let name = format!("t{}", self.names);
        let (source, is_wide) = match self.random.u8(..12) {
            0 => ("joined".into(), false),
            1..4 if self.has_cte => ("shared".into(), false),
            4 if depth > 0 => {
                let (table, inner) = (self.pick(&TABLES), [Item { name: "inside".into(), is_wide: true }]);
                (format!("(SELECT * FROM {table} inside WHERE {})", self.condition(&inner, &inner, 0)), true)
            }
            5 | 6 if depth > 0 => (format!("({})", self.subquery(outer, depth - 1)), false),
            _ => (self.pick(&TABLES).into(), true),
        };
        (format!("{source} {name}"), Item { name, is_wide })
    }

    fn from(&mut self, outer: &[Item], depth: u8) -> (String, Vec<Item>) {
        let (mut sql, first) = self.item(&[], depth);
        let mut items = vec![first];
        for joins in 0..self.random.u8(..=depth) {
            let kind = self.pick(&["JOIN", "JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]);
            let is_lateral = !self.is_sqlite && matches!(kind, "JOIN" | "LEFT JOIN") && self.one_in(6);
            let (next, item) = match is_lateral {
                true => {
                    self.names += 1;
                    let name = format!("t{}", self.names);
                    (
                        format!("LATERAL ({}) {name}", self.subquery(&[outer, &items].concat(), 0)),
                        Item { name, is_wide: false },
                    )
                }
                false => self.item(&[], depth - 1),
            };
            let equality = format!("{} = {}", self.integer(std::slice::from_ref(&item)), self.integer(&items));
            items.push(item);
            let on = match self.random.u8(..8) {
                0 if joins == 0 => format!("USING ({})", self.pick(&INTEGERS)),
                1 if kind != "FULL JOIN" => format!("ON {}", self.condition(&items, &items, depth - 1)),
                2..4 => format!("ON {equality} AND {}", self.condition(&items, &items, depth - 1)),
                _ => format!("ON {equality}"),
            };
            sql += &format!(" {kind} {next} {on}");
        }
        (sql, items)
    }

    /// A FROM and a WHERE, which may name the outer items.
    fn rows(&mut self, outer: &[Item], depth: u8) -> (String, Vec<Item>) {
        let (from, items) = self.from(outer, depth);
        let mut condition = self.condition(&items, &[outer, &items].concat(), depth);
        if !outer.is_empty() && !self.one_in(4) {
            let link = format!("{} = {}", self.integer(&items), self.integer(outer));
            condition = if self.random.bool() { link } else { format!("{link} AND {condition}") };
        }
        (if self.one_in(4) { format!("FROM {from}") } else { format!("FROM {from} WHERE {condition}") }, items)
    }

    /// One that has the columns `id`, `x` and `y`.
    fn subquery(&mut self, outer: &[Item], depth: u8) -> String {
        let (rows, items) = self.rows(outer, depth);
        let [id, x, y] = [(); 3].map(|()| self.integer(&items));
        let plain = format!("{id} AS id, {x} AS x, {y} AS y {rows}");
        match self.random.u8(..10) {
            0 => format!("SELECT DISTINCT {plain}"),
            1 => format!("SELECT {plain} ORDER BY 1, 2, 3 LIMIT 2"),
            2 => format!("SELECT {plain} ORDER BY 1, 2, 3 LIMIT 9 OFFSET 1"),
            3 => format!("SELECT {id} AS id, max({x}) AS x, count(*) AS y {rows} GROUP BY {id}"),
            4 => format!("SELECT {id} AS id, {x} AS x, rank() OVER (ORDER BY {y}) AS y {rows}"),
            5 | 6 => {
                let (operator, (rows, items)) =
                    (self.pick(&["UNION", "UNION ALL", "EXCEPT", "INTERSECT"]), self.rows(outer, 0));
                format!("SELECT {plain} {operator} SELECT {} {rows}", [(); 3].map(|()| self.integer(&items)).join(", "))
            }
            7 if !self.is_sqlite => format!("SELECT DISTINCT ON (2) {plain} ORDER BY 2, 1, 3"),
            8 if !self.is_sqlite => {
                format!("SELECT {id} AS id, {x} AS x, count(*) AS y {rows} GROUP BY ROLLUP ({id}, {x})")
            }
            _ => format!("SELECT {plain}"),
        }
    }

    fn scalar(&mut self, outer: &[Item], depth: u8) -> String {
        let (rows, items) = self.rows(outer, depth);
        let column = self.integer(&items);
        match self.random.u8(..3) {
            0 => format!("(SELECT count(*) {rows})"),
            1 => format!("(SELECT max({column}) {rows})"),
            _ => format!("(SELECT {column} {rows} ORDER BY 1 LIMIT 1)"),
        }
    }

    fn conditions(&mut self, own: &[Item], all: &[Item], depth: u8) -> String {
        let first = format!("{} = {}", self.integer(own), self.number());
        match self.random.u8(..6) {
            0 | 1 => first,
            2..5 => format!("{first} AND {}", self.condition(own, all, depth)),
            _ => format!("{} AND {} OR {first}", self.condition(own, all, depth), self.condition(own, all, 0)),
        }
    }

    /// It is about a column of `own`, and may compare that with any of `all`.
    fn condition(&mut self, own: &[Item], all: &[Item], depth: u8) -> String {
        let (column, not) = (self.integer(own), if self.one_in(3) { "NOT " } else { "" });
        match self.random.u8(..24) {
            0 | 1 => format!("({} OR {})", self.condition(own, all, depth), self.condition(own, all, 0)),
            2 | 3 => format!("{not}({} AND {})", self.condition(own, all, depth), self.condition(own, all, 0)),
            4 | 5 if depth > 0 => {
                format!("{not}EXISTS (SELECT {} {})", self.pick(&["1", "*", "count(*)"]), self.rows(all, depth - 1).0)
            }
            6 | 7 if depth > 0 => {
                format!("{column} {not}IN (SELECT {} FROM ({}) s)", self.pick(&INTEGERS), self.subquery(&[], depth - 1))
            }
            8 if depth > 0 => format!("{column} = {}", self.scalar(all, depth - 1)),
            9 => format!("{column} {not}IN ({}, {})", self.number(), self.number()),
            10 => format!("{column} {} {}", self.pick(&["<", ">=", "<>", "IS DISTINCT FROM"]), self.number()),
            11 => format!("{column} IS {not}NULL"),
            12 => format!("{column} = {}", self.integer(all)),
            13 => {
                let argument = if self.random.bool() { Argument::Null } else { Argument::Int(self.random.i64(0..4)) };
                format!("({0} IS NULL OR {column} = {0})", self.bind(argument))
            }
            14 => {
                let numbers = (0..self.random.u8(..3)).map(|_| self.random.i64(0..4)).collect();
                let list = self.bind(Argument::Ints(numbers));
                if self.is_sqlite {
                    format!("{column} IN (SELECT value FROM json_each({list}))")
                } else {
                    format!("{column} = ANY({list})")
                }
            }
            15..22 => self.of_any_kind(own, all).unwrap_or_else(|| format!("{column} = {}", self.number())),
            _ => format!("{column} = {}", self.number()),
        }
    }

    /// Compares a column with a value or a column of its family, which need not be of its type.
    fn of_any_kind(&mut self, own: &[Item], all: &[Item]) -> Option<String> {
        let item = Some(self.pick(own)).filter(|item| item.is_wide)?;
        let (name, _, family, values) = self.pick(self.kinds);
        let relatives = Vec::from_iter(self.kinds.iter().filter(|kind| kind.2 == family).copied());
        let (other, other_type, _, other_values) =
            if self.random.bool() { self.pick(&relatives) } else { *relatives.iter().find(|it| it.0 == name)? };
        let column = format!("{}.{}", item.name, if family == "text" && self.one_in(8) { "note" } else { name });
        let value = match (self.random.u8(..5), self.pick(all)) {
            (0 | 1, item) if item.is_wide => format!("{}.{other}", item.name),
            (2, _) if self.is_sqlite => self.stored(values),
            (2, _) => format!("'{}'", self.pick(values)),
            _ => {
                let value = self.pick(other_values);
                let value = self.bind(Argument::Text(value.into()));
                match other_type.split(' ').next()? {
                    _ if self.is_sqlite => value,
                    "text" => self.pick(&[value.clone(), format!("lower({value})")]),
                    other_type => format!("CAST({value} AS {other_type})"),
                }
            }
        };
        Some(if self.random.bool() { format!("{column} = {value}") } else { format!("{value} = {column}") })
    }
}

//! Finds out all that a plan needs: from the server, from the analysis, and from the server's check of that.
//!
//! The invariant: what is not known to be safe is a gap, and what the server has not confirmed leaves its tables whole.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::engine::{
    Calls, Carrier, Column, Dialect, Gap, GapKind, Generation, Inventory, Relation, Sent, TableInfo, is_time_type,
    may_parse_time,
};
use crate::query::analysis::{Analysis, Catalog, Field, Table, Text, Words, analyze, names_in};
use crate::schema::{Definitions, Inspector};
use crate::{Error, Result};

/// The parser, the walk and the printer all recurse. This is only address space until they do.
const STACK: usize = 256 << 20;

pub(super) const NOT_A_READ: &str = "this is not one query that only reads";

pub(super) struct Survey<DB: Dialect> {
    /// The statement, without a semicolon or what follows one.
    pub statement: String,
    /// A comment that no other plan's statements end with.
    pub mark: String,
    /// That of its cache.
    pub session: String,
    pub gaps: Vec<Gap>,
    pub inventory: Inventory,
    /// For each relation, if its changes are in the log.
    pub tracked: Vec<Option<Tracked<DB>>>,
    pub analyzed: Option<Analyzed>,
    /// Why it was not analyzed.
    pub why_whole: Option<String>,
    pub carrier: Option<Carrier>,
    pub parameters: usize,
    pub names_time_type: bool,
    pub may_be_folded: bool,
    /// It has an ORDER BY somewhere.
    pub is_ordered: bool,
}

pub(super) struct Tracked<DB: Dialect> {
    pub table: Arc<TableInfo<DB::Extra>>,
    pub generation: Option<Generation>,
}

pub(super) struct Analyzed {
    /// Its tables are the inventory's relations.
    pub catalog: Arc<Catalog>,
    pub analysis: Analysis,
    /// Those of the analysis's values.
    pub types: Vec<String>,
}

impl<DB: Dialect> Tracked<DB> {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.table.columns.iter().find(|column| column.name == name)
    }
}

/// Works on a thread of its own, which keeps a long text off the caller's, and survives a panic of the parser.
async fn apart<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (tell, told) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("flowstore-analysis".into()).stack_size(STACK);
    thread.spawn(move || drop(tell.send(work()))).map_err(Error::retryable)?;
    told.await.map_err(|_| Error::invalid("the analysis panicked"))
}

/// Whether a text is anything but one read, as far as can be told with no plan.
pub(super) async fn is_refused<DB: Dialect>(connection: &mut DB::Connection, sql: &str) -> bool {
    matches!(Text::read(sql, DB::GRAMMAR), Text::Refused) || DB::would_write(connection, sql).await
}

impl<DB: Dialect> Survey<DB> {
    pub async fn take(
        connection: &mut DB::Connection,
        inspector: &Inspector<DB>,
        query: &Sent<DB>,
        session: &str,
    ) -> Result<(Self, Definitions)> {
        let (sql, mut definitions) = (query.sql.clone(), Definitions::default());
        let mut survey = Self {
            statement: String::new(),
            mark: format!("\n/* flowstore plan {:016x} */", fastrand::u64(..)),
            session: session.to_owned(),
            gaps: Vec::new(),
            inventory: Inventory::default(),
            tracked: Vec::new(),
            analyzed: None,
            why_whole: None,
            carrier: None,
            parameters: 0,
            names_time_type: false,
            may_be_folded: false,
            is_ordered: false,
        };
        match apart(move || Text::read(sql.as_str(), DB::GRAMMAR)).await? {
            Text::Query(words) => survey.examine(connection, inspector, query, words, &mut definitions).await?,
            Text::Unread(why) if !DB::would_write(connection, query.sql.as_str()).await => {
                survey.gaps = vec![GapKind::Private.because(&why), GapKind::Opaque.because(why)];
                // It goes to the database as it is.
                survey.mark.clear();
            }
            _ => survey.gaps.push(GapKind::Writes.because(NOT_A_READ)),
        }
        Ok((survey, definitions))
    }

    async fn examine(
        &mut self,
        connection: &mut DB::Connection,
        inspector: &Inspector<DB>,
        query: &Sent<DB>,
        Words { length, mut calls, mut dotted, parameters }: Words,
        definitions: &mut Definitions,
    ) -> Result<()> {
        (self.statement, self.parameters) = (query.sql.as_str()[..length].to_owned(), parameters);
        self.is_ordered = calls.keywords.contains("order");
        self.inventory = DB::inventory(connection, &inspector.runner.home, query.clone(), names_in).await?;
        self.gaps = std::mem::take(&mut self.inventory.gaps);
        for definition in self.inventory.relations.iter().filter_map(|relation| relation.definition.as_ref()) {
            match Words::of_view(definition, DB::GRAMMAR) {
                Some(words) => {
                    calls.extend(words.calls);
                    dotted.extend(words.dotted);
                }
                None => self.gaps.extend(
                    [GapKind::Private, GapKind::Opaque].map(|it| it.because("it has a view that cannot be read")),
                ),
            }
        }
        self.names_time_type = DB::CASTS_READ_THE_CLOCK && calls.names.iter().any(|name| is_time_type(name));
        let names = self.inventory.relations.iter().map(|relation| &relation.name).chain(&calls.functions);
        definitions.add::<DB>(connection, names.cloned().chain([String::new()]).collect()).await?;
        let verdict = DB::judge(connection, &self.inventory, &calls).await?;
        self.gaps.extend(verdict.gaps);
        self.may_be_folded = verdict.may_be_folded;
        let untracked = self.find_tracked(connection, inspector).await?;

        let analyzed = match self.gaps.iter().all(|gap| gap.kind == GapKind::Unfollowed) {
            true => self.analyze(connection, verdict.aggregates).await?,
            false => Err("it calls a function that may read anything".to_owned()),
        };
        let (fields, parses_times) = match &analyzed {
            Ok(Analyzed { analysis, .. }) => (analysis.loose_names.clone(), analysis.parses_times),
            Err(_) => (dotted, self.names_time_type),
        };
        if !fields.is_empty() {
            definitions.add::<DB>(connection, fields.clone()).await?;
            self.gaps.extend(DB::judge(connection, &self.inventory, &Calls { fields, ..calls }).await?.gaps);
        }
        if parses_times {
            self.gaps.push(may_parse_time());
        }
        let is_used = |place: usize| {
            self.inventory.relations[place].is_read
                || analyzed.as_ref().is_ok_and(|it| it.analysis.named.contains(&place))
        };
        // First, since their remedy is the plainest.
        let untracked = Vec::from_iter(untracked.into_iter().filter(|(place, _)| is_used(*place)).map(|(_, gap)| gap));
        self.gaps.splice(..0, untracked);
        (self.analyzed, self.why_whole) = analyzed.map_or_else(|why| (None, Some(why)), |it| (Some(it), None));
        if self.gaps.iter().all(|gap| gap.kind <= GapKind::Opaque) {
            self.carrier = DB::carrier(connection, &self.inventory, &self.statement).await?;
        }
        Ok(())
    }

    /// Gives the place of each table that is not tracked, with its gap.
    async fn find_tracked(
        &mut self,
        connection: &mut DB::Connection,
        inspector: &Inspector<DB>,
    ) -> Result<Vec<(usize, Gap)>> {
        let (mut untracked, is_private) = (Vec::new(), self.gaps.iter().any(|gap| gap.kind >= GapKind::Private));
        for (place, Relation { stores, .. }) in self.inventory.relations.iter().enumerate() {
            let found = match stores.is_empty() || is_private {
                true => None,
                false => Some(inspector.captured_one_of(connection, stores).await?),
            };
            let tracked = found.map(|found| {
                let found = found?;
                let (table, _) = found.table.clone()?;
                Result::<_>::Ok(Tracked { table, generation: found.state.logging.generation.clone() })
            });
            let gap = |cause: Error| untracked.push((place, GapKind::Unfollowed.because(cause.to_string())));
            self.tracked.push(tracked.and_then(|tracked| tracked.map_err(gap).ok()));
        }
        Ok(untracked)
    }

    /// The inner error tells why its tables are whole.
    async fn analyze(
        &self,
        connection: &mut DB::Connection,
        aggregates: BTreeSet<String>,
    ) -> Result<Result<Analyzed, String>> {
        let tables =
            self.inventory.relations.iter().zip(&self.tracked).map(|(it, tracked)| table_of(it, tracked.as_ref()));
        let catalog = Arc::new(Catalog { grammar: DB::GRAMMAR, tables: tables.collect(), aggregates });
        let (sql, shared) = (self.statement.clone(), Arc::clone(&catalog));
        let analysis = match apart(move || analyze(&sql, &shared)).await {
            Ok(Ok(analysis)) => analysis,
            Ok(Err(why)) => return Ok(Err(why)),
            Err(error) if error.is_retryable() => return Err(error),
            Err(error) => return Ok(Err(error.to_string())),
        };
        let mut relations = self.inventory.relations.iter().enumerate();
        if let Some((_, missed)) = relations.find(|(place, it)| it.is_read && !analysis.named.contains(place)) {
            return Ok(Err(format!("the server reads {}, which the analysis did not find", missed.name)));
        }
        for (written, printed) in &analysis.printings {
            let program = DB::program(connection, &self.inventory, written).await?;
            if program.is_none() || program != DB::program(connection, &self.inventory, printed).await? {
                return Ok(Err("the server did not confirm how it was parsed".into()));
            }
        }
        let values = Vec::from_iter(analysis.values.iter().map(|value| (&*value.sql, value.is_list)));
        let types = if values.is_empty() {
            Some(Vec::new())
        } else {
            DB::types_of(connection, &self.inventory, values).await?
        };
        Ok(match types.filter(|types| types.len() == analysis.values.len()) {
            Some(types) => Ok(Analyzed { catalog, analysis, types }),
            None => Err("the types of its values are not known".into()),
        })
    }
}

fn table_of<DB: Dialect>(relation: &Relation, tracked: Option<&Tracked<DB>>) -> Table {
    let fold = |name: &str| DB::GRAMMAR.fold(name, true);
    let field = |name: &String| {
        let column = tracked.and_then(|tracked| tracked.column(name));
        let generation = tracked.and_then(|tracked| tracked.generation.as_ref());
        Field {
            name: fold(name),
            compares_as: column.and_then(DB::compares_as),
            has_tag: column
                .zip(generation)
                .is_some_and(|(column, generation)| generation.tag_place_of(column).is_some()),
            is_time_or_number: column.is_some_and(|column| is_time_type(&column.base_type) || column.is_discrete),
        }
    };
    let indexes = tracked.iter().flat_map(|tracked| &tracked.table.indexes).filter_map(|index| {
        let places = index.columns.iter().map(|name| relation.columns.iter().position(|column| column == name));
        Some((places.collect::<Option<Vec<_>>>().filter(|places| !places.is_empty())?, index.is_unique))
    });
    Table {
        schema: fold(&relation.schema),
        name: fold(&relation.name),
        is_visible: relation.is_visible,
        fields: relation.columns.iter().map(field).collect(),
        indexes: indexes.collect(),
        definition: relation.definition.clone(),
    }
}

//! A part of a SELECT while it is being lowered. It holds at most one operator: a second one first
//! seals what is there as a hidden view.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::logical_expr::Expr;

use super::{Lowered, Lowering, without_hop};
use crate::columns::positional_schema;
use crate::pipeline::frontier::{Frontier, Lineage, TimeColumn};
use crate::pipeline::steps::{Scope, Step};
use crate::pipeline::{Branch, Condition, Input, Operator, Origin, Steps, View};
use crate::sql::{Windows, at};
use crate::state::schemas::row_metadata;

/// An expression over positions, and how the user wrote it.
pub type Labelled = (Expr, String);

pub enum Body {
    Scan(Vec<Branch>),
    Operator { inputs: Vec<Input>, operator: Box<Operator>, frontier: Arc<Frontier>, finish: Steps },
}

pub struct Relation {
    pub body: Body,
    pub types: Vec<DataType>,
    pub times: Vec<Option<TimeColumn>>,
    /// As the user's SQL has them, as far as it does.
    pub names: Vec<String>,
    /// The windows of a HOP whose step is still to come.
    pub hop: Option<Windows>,
}

impl Relation {
    pub fn scan(from: Origin, schema: &Schema, times: &[Option<TimeColumn>], columns: Option<Vec<usize>>) -> Self {
        let columns = columns.unwrap_or_else(|| (0..schema.fields().len()).collect());
        let types = columns.iter().map(|&column| schema.field(column).data_type().clone()).collect();
        let times = columns.iter().map(|&column| times[column].clone()).collect();
        Self {
            body: Body::Scan(vec![Branch { from, columns, steps: Steps::default() }]),
            types,
            times,
            hop: None,
            names: Vec::new(),
        }
    }

    pub fn of_operator(
        inputs: Vec<Input>,
        operator: Operator,
        frontier: Arc<Frontier>,
        columns: Vec<(DataType, Option<TimeColumn>)>,
    ) -> Self {
        let (types, times) = columns.into_iter().unzip();
        Self {
            body: Body::Operator { inputs, operator: Box::new(operator), frontier, finish: Steps::default() },
            types,
            times,
            hop: None,
            names: Vec::new(),
        }
    }

    pub fn push(&mut self, step: Step) {
        let step = (self.types.len(), step);
        match &mut self.body {
            Body::Scan(branches) => branches.iter_mut().for_each(|branch| branch.steps.0.push(step.clone())),
            Body::Operator { finish, .. } => finish.0.push(step),
        }
    }

    fn is_join(&self) -> bool {
        matches!(&self.body, Body::Operator { operator, .. } if matches!(**operator, Operator::Join(_)))
    }

    /// Its values and, after them, their metadata.
    pub fn scope(&self) -> Lowered<Scope> {
        let metadata = row_metadata(self.is_join()).into_iter().map(|(_, kind)| kind);
        Ok(Scope::new(&self.types.iter().cloned().chain(metadata).collect::<Vec<_>>())?)
    }

    /// Of a relation that [`Lowering::scanned`] gave, for an operator that goes by the column `time`.
    pub fn into_input(self, time: usize) -> Input {
        let offsets = self.times.get(time).and_then(Option::as_ref).map(|time| time.offsets).unwrap_or_default();
        let branches = if let Body::Scan(branches) = self.body { branches } else { Vec::new() };
        Input { branches, types: self.types, time, offsets }
    }
}

impl Lowering<'_> {
    pub(super) fn condition(&self, scope: &Scope, tests: Vec<Labelled>) -> Lowered<Condition> {
        Ok(Condition(
            tests
                .into_iter()
                .map(|(test, label)| scope.compile(&self.pipeline.session, test, label))
                .collect::<Result<_, _>>()?,
        ))
    }

    pub(super) fn filter(&mut self, relation: Relation, tests: Vec<Labelled>) -> Lowered<Relation> {
        // A join's own table is the record of which events are paired, so it keeps every pair.
        let mut relation = if relation.is_join() { self.scanned(relation) } else { relation };
        let condition = self.condition(&relation.scope()?, tests)?;
        relation.push(Step::Filter(condition));
        Ok(relation)
    }

    pub(super) fn project(&self, relation: &mut Relation, values: Vec<Labelled>) -> Lowered<()> {
        let values: Vec<_> = values.into_iter().map(|(value, label)| (without_hop(value, relation), label)).collect();
        if values.len() == relation.types.len()
            && values.iter().enumerate().all(|(position, (value, _))| *value == at(position))
        {
            return Ok(());
        }
        let (session, scope) = (&self.pipeline.session, relation.scope()?);
        let mut lineage = Lineage::new(session, &scope, &relation.times);
        let times = values.iter().map(|(value, _)| lineage.of(value)).collect();
        let values = values
            .into_iter()
            .map(|(value, label)| scope.compile(session, value, label))
            .collect::<Result<Vec<_>, _>>()?;
        let types = values.iter().map(|value| value.expression.kind.clone()).collect();
        relation.push(Step::Project(values));
        (relation.types, relation.times) = (types, times);
        Ok(())
    }

    /// The same rows, ready for another operator.
    pub(super) fn scanned(&mut self, relation: Relation) -> Relation {
        if matches!(relation.body, Body::Scan(_)) {
            return relation;
        }
        let sealed = self.seal(relation, None);
        let view = &self.pipeline.views[sealed];
        Relation::scan(Origin::View(sealed), &view.schema, &view.times, None)
    }

    /// Makes a view of `relation`: the user's own if it has a `schema`, else a hidden one.
    pub(super) fn seal(&mut self, relation: Relation, schema: Option<SchemaRef>) -> usize {
        let (views, definition) = (&mut self.pipeline.views, &self.definition);
        let Relation { body, types, times, names, .. } = relation;
        let (inputs, operator, frontier, finish) = match body {
            Body::Operator { inputs, operator, frontier, finish } => (inputs, *operator, frontier, finish),
            Body::Scan(branches) => {
                let frontier = |branch: &Branch| match branch.from {
                    Origin::Source(source) => Arc::new(Frontier::Source { source, lateness: definition.lateness }),
                    Origin::View(view) => views[view].frontier.clone(),
                };
                // Only rows from sources can be too late, so only sources say when they are.
                let reads_source = !branches.iter().all(Branch::reads_view);
                let deciding = branches.iter().filter(|branch| !reads_source || !branch.reads_view());
                let frontier = Arc::new(Frontier::Least(deciding.map(frontier).collect()));
                let input =
                    Input { branches, time: types.len() + 2, types: types.clone(), offsets: Default::default() };
                (vec![input], Operator::Map, frontier, Steps::default())
            }
        };
        let sources = inputs.iter().flat_map(|input| &input.branches).flat_map(|branch| match branch.from {
            Origin::Source(source) => [source].into(),
            Origin::View(view) => views[view].sources.clone(),
        });
        let (owner, sources) = (definition.name.to_owned(), sources.collect());
        let hidden = schema.is_none();
        let name = if hidden {
            format!("{owner}#{}", 1 + views.iter().filter(|view| view.owner == owner).count())
        } else {
            owner.clone()
        };
        let schema = schema.unwrap_or_else(|| positional_schema(types));
        let label = |(column, field): (usize, &FieldRef)| match names.get(column).filter(|_| hidden) {
            Some(name) if names[..column].contains(name) => format!("{name}_{column}"),
            name => name.unwrap_or(field.name()).clone(),
        };
        views.push(View {
            labels: schema.fields().iter().enumerate().map(label).collect(),
            name,
            owner,
            hidden,
            lateness: definition.lateness,
            inputs,
            operator,
            finish,
            schema,
            frontier,
            times,
            sources,
        });
        views.len() - 1
    }
}

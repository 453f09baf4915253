//! The names that a query can use. A table is planned only when a query names it.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::datasource::{TableType, ViewTable};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::context::SessionState;

use super::Tables;
use super::tables::Plan;
use crate::error::Result;

pub type Build = Box<dyn Fn(&Tables) -> Result<Plan> + Send + Sync>;

struct Schema {
    tables: Arc<Tables>,
    named: Vec<(String, Build)>,
}

pub fn register(session: &SessionState, tables: Arc<Tables>) -> Result<()> {
    let schemas = [
        ("public", user_tables(&tables)),
        ("system", super::system::tables()),
        ("state", super::system::state_tables(&tables)),
    ];
    if let Some(catalog) = session.catalog_list().catalog(&session.config_options().catalog.default_catalog) {
        for (name, named) in schemas {
            catalog.register_schema(name, Arc::new(Schema { tables: tables.clone(), named }))?;
        }
    }
    Ok(())
}

fn user_tables(tables: &Tables) -> Vec<(String, Build)> {
    let mut named: Vec<(String, Build)> = Vec::new();
    for (name, view) in tables.snapshot.views.iter().filter(|(_, view)| !view.hidden) {
        let has_join = view.paired
            || tables.snapshot.views.iter().any(|(part, state)| state.paired && part.starts_with(&format!("{name}#")));
        for ending in ["", "_revisions", "_errors"].into_iter().chain(has_join.then_some("_unmatched")) {
            let name = name.clone();
            named.push((
                format!("{name}{ending}"),
                Box::new(move |tables| tables.of_view(&name, &tables.snapshot.views[&name], ending)),
            ));
        }
    }
    for name in tables.snapshot.sources.keys() {
        for ending in ["", "_too_late", "_conflicts", "_quarantine"] {
            let name = name.clone();
            named.push((format!("{name}{ending}"), Box::new(move |tables| tables.of_source(&name, ending))));
        }
    }
    named
}

#[async_trait]
impl SchemaProvider for Schema {
    fn table_names(&self) -> Vec<String> {
        self.named.iter().map(|(name, _)| name.clone()).collect()
    }

    async fn table(&self, name: &str) -> DataFusionResult<Option<Arc<dyn TableProvider>>> {
        let Some((_, build)) = self.named.iter().find(|(known, _)| known == name) else { return Ok(None) };
        let plan = tokio::task::block_in_place(|| build(&self.tables))?.build()?;
        Ok(Some(Arc::new(ViewTable::new(plan, None))))
    }

    async fn table_type(&self, name: &str) -> DataFusionResult<Option<TableType>> {
        Ok(self.table_exist(name).then_some(TableType::Base))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.named.iter().any(|(known, _)| known == name)
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_list().entries(self.table_names()).finish()
    }
}
